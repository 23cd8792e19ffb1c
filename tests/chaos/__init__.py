"""Many clients against a cluster that is made to fail. docs/contributing.md says how to run it."""
