"""What does not depend on the number of cores, at the counts of a real node."""
