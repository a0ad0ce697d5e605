"""Finds what holds each block, and what a fix would do to the timeline."""
