"""From a batch's indices to its tensors, on threads or in worker processes."""
