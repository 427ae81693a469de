"""What Linux, Python and torch provide: mounts, cgroups, CPUs, threads, workers, random generators."""
