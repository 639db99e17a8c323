"""From a Python function to a plan for a kernel."""
