"""Real GPUs, read through the allocator's history and CUDA events."""
