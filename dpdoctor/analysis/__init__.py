"""Analyses a record: what each block is, where time goes, and what a change would do."""
