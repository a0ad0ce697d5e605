"""DataParallel."""
