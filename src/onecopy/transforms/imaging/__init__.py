"""Pixel work that releases the GIL: arrays in, arrays out."""
