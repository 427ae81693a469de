"""What a segment holds: records by slot, records by key, or one blob."""
