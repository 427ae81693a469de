"""Image datasets whose files the user's own `loader` opens."""
