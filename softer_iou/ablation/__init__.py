"""Comparing and tuning post-processors on stored candidates, and the report of it."""
