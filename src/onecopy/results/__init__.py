"""What the user's code returns: `cache`, `memoize` and `once`."""
