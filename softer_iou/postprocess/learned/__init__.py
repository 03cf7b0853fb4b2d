"""Duplicate removers that are learned: each rescores candidates so that one per object keeps a high score."""
