"""Text models and their training."""
