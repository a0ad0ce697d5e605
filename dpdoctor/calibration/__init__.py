"""Measures a machine's kernels, host and links, for later simulations to use."""
