"""Is this the same computation? Hashing, what code reads, draws, and whether a result may be stored."""
