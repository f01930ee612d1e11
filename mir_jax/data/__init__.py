"""The road from files to batches: `dataset.toml`, checked scenes, cached TFDS tiles, Grain."""
