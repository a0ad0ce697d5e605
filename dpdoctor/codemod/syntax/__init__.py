"""The user's source as concrete syntax trees: finding things in them, following values, and editing."""
