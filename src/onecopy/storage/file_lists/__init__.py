"""Reading file lists: each format yields batches of Arrow arrays, which one writer turns into rows."""
