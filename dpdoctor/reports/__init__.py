"""Renders a run for people. Nothing here imports torch or pandas."""
