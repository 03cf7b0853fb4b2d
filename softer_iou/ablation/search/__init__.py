"""Choosing a pipeline on the tuning images."""
