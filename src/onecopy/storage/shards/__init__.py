"""WebDataset's shards: which files a pattern names, and which samples each holds."""
