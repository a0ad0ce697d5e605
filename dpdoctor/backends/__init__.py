"""Backends give the tracker one stream of allocations and times, from real or simulated GPUs."""
