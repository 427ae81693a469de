"""Python values in shared memory: keys, the sample codec, shared containers, `share` and `once`."""
