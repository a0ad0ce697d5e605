"""Starts the script in a real interpreter, monitors it from outside, and collects its records."""
