"""`once`: one large result for the machine."""
