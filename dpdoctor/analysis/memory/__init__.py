"""Finds what holds each block, and what a cure would do to the timeline."""
