"""Small samples of one form, gathered a column at a time, with next to no Python for each.

They come from caches with no transform, or from plain tensors and arrays. The result is `default_collate`'s.
"""
