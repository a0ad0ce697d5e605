"""Starts the script in a real interpreter, watches it from outside, and collects what it left."""
