"""Where the memory goes: readings of processes, audits of datasets, checks of the machine."""
