"""Writes the port from DataParallel to DDP as a patch. `port.py` has the function that does it."""
