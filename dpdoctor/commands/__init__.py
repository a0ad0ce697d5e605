"""Implements each command as a plain function."""
