"""Describes GPUs and the links between them. It needs only the standard library."""
