"""Datasets that read from a cache, and what all of them have in common."""
