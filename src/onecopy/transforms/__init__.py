"""Other libraries' transforms, run by quicker kernels."""
