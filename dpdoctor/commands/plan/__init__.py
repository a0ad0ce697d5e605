"""Searches for set-ups with which a script fits its GPUs. `command.py` has the entry."""
