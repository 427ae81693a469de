"""Where a dataset's files lie: a folder, an archive or a URL, behind one interface."""
