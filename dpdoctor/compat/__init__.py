"""Ways to get inside another program without editing it. Standard library only."""
