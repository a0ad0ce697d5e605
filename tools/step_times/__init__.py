"""Measures step times and host costs on a real GPU, and scores the cost model against them."""
