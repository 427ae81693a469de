"""`onecopy run` and `install`: speeding up a program's own `DataLoader`s, with no line of it changed."""
