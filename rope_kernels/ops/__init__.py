"""One file an op: its geometry and its arguments."""
