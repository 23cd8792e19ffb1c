"""A proxy that passes traffic through, and a scribe in another process that makes it a trace."""
