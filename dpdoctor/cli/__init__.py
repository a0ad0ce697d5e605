"""The command line. One file a command; the work is done in `workflows` and `reports`."""

from dpdoctor.cli.app import main

__all__ = ["main"]
