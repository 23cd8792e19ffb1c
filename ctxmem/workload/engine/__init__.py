"""Playing a trace through a real engine, and comparing such runs."""
