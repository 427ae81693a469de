"""`share`: moving the large parts of a value into shared containers."""
