"""`cache`: any map-style dataset of the user's."""
