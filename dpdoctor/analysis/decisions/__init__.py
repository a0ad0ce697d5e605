"""What `check`, `compare` and `fit` conclude from their runs."""
