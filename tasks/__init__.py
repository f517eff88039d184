"""Tasks: the two landers, and a user's own `Plant`."""
