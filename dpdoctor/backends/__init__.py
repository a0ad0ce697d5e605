"""Back ends give the probe one stream of allocations and times, from real or virtual GPUs."""
