"""`audit`: what a dataset's ranks and workers will copy."""
