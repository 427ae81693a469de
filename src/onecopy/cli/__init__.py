"""The command line, and the diagnostics behind it."""
