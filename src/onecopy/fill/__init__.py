"""`warm`: loading what a cache lacks, at the storage's full speed."""
