"""A DataParallel job's step, and what changes to it would do to its time."""
