"""A proxy that passes traffic through, and a second process that writes it down as a trace."""
