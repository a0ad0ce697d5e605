"""Scores the model of links against step times that others published."""
