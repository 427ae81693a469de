"""Read-only lists, dicts, arrays, tensors and frames that lie in shared memory."""
