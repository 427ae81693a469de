"""Where the random numbers of a pass come from, so that it repeats wherever one of `DataLoader`'s would."""
