"""Cached datasets, and filling them."""
