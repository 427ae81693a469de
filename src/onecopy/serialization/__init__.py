"""Python values as bytes and as digests."""
