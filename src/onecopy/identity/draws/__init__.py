"""Random generators: finding them, and noticing that code draws from one."""
