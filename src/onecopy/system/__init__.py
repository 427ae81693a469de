"""What Linux, Python and torch provide: mounts, cgroups, CPUs, locks, threads and processes."""
