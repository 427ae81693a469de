"""One cache's memory: its header, where it lies, and how processes find it."""
