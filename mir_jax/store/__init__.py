"""What is kept on disk: step directories, run directories and pretrained weights."""
