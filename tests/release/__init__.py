"""Both compatibility promises, proven against a build of the released commit."""
