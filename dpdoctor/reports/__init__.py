"""Renders a run for people. Nothing here imports torch, and only `rule_docs`, through the rules, imports pandas."""
