"""Reports what a call would do, and why, without running it."""
