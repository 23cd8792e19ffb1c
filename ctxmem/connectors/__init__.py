"""Connectors for inference engines. Import the one you need: each loads its engine."""
