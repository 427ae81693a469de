"""What an object holds in private memory, by attribute, for `audit` and for the warning of `share`."""
