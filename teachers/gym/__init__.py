"""Controllers for LunarLander-v3. They see its eight observations and nothing else."""
