"""How each kind of server is asked for a file, and how long we wait for it."""
