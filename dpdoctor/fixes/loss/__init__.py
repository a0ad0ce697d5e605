"""Taking a loss apart: what can run on each chunk, and how the chunks' results are joined."""
