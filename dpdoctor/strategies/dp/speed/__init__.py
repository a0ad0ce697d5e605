"""The work in a step, and how long it would take under each strategy."""
