"""A profiler and doctor for PyTorch DataParallel and DDP training."""

__version__ = "0.1.0"
