"""One builder for each public benchmark. A builder turns the download into a prepared TFDS dataset."""
