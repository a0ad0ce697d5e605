"""Patching, import hooks, and the manifest of the torch names that dpdoctor relies on. Standard library only."""
