"""Import of a user's own logs: files with one row per step, and Minari datasets."""
