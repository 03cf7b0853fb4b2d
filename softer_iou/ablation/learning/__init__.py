"""Training the stages that learn from stored candidates."""
