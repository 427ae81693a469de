"""Taking a source apart at its one call of its transform."""
