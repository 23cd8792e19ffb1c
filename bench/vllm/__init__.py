"""Time to first token in a real vLLM, beside its other connectors."""
