"""Finds the fastest config for a call by timing candidates."""
