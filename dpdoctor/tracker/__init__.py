"""Runs inside the script's process, and records its steps, phases, allocations and writes."""
