"""Pillow's images, read from the cache and decoded only as far as they are needed."""
