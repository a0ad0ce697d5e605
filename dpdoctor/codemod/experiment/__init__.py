"""The runs that `fix` makes for itself: of patched text, to survey expressions, and to record values."""
