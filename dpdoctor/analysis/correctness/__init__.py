"""What went wrong in the passes that the probe inspected."""
