"""Turn by turn, how much of a session's prefix hit, and why the rest did not."""
