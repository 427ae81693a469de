"""Worker processes for `Loader` and `warm`, and the way back for their results."""
