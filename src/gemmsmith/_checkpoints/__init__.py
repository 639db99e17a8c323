"""Reads the checkpoints that other tools write."""
