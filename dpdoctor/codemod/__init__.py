"""Patches for findings. `patches/` has one file a rule, and `syntax/` reads and edits source without knowing torch."""
