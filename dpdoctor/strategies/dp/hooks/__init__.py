"""DataParallel's hooks, which run inside the script."""
