"""Playing a trace against the simulator or live nodes, and reporting on it."""
