"""Several machines filling their caches together."""
