"""What is known about GPUs and the links between them. Standard library only."""
