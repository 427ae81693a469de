"""Which rank reads which sample, and when."""
