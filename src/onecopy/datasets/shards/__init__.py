"""`Shards`: WebDataset's tars as a map-style dataset."""
