"""DDP's hooks, which run inside the script."""
