"""What becomes of the tool calls of a model."""
