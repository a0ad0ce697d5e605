"""Runs inside the script's process: steps, phases, who owns each tensor, the write guard."""
