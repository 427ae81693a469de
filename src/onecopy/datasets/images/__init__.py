"""`ImageFolder` and `ImageList`."""
