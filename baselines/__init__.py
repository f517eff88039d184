"""RL policies, and their training. Flying one needs torch alone; training needs the extra `rl`."""
