"""`Loader`: its epochs, its saved state and its passes."""
