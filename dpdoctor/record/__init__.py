"""The typed, versioned facts of a run. Standard library only."""
