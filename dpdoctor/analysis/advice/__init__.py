"""Writes cures as code in the script's own names."""
