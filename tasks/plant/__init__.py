"""A user's own plant, as a task."""
