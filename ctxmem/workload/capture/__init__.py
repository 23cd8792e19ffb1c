"""A pass-through proxy, and a second process that records its traffic as a trace."""
