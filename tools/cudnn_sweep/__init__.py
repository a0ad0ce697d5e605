"""Measures what cuDNN allocates on a real GPU, and fits and scores the models of it."""
