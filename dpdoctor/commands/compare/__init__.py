"""Runs one script under several strategies, and says which to take."""
