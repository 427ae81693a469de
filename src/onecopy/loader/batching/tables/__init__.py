"""Whole batches as tables for the compiled kernel, with next to no Python for each sample.

They serve samples of one image, with or without a mask, whose steps all draw for batches. The result is that
of reading each.
"""
