"""Defines the typed, versioned facts of a run. What the script's process imports needs only the standard library."""
