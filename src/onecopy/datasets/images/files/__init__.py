"""Which files an image dataset has, where they lie, and what names them in a store."""
