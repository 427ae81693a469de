"""Segments of memory that every process on the machine can find, and what is laid out in them."""
