"""Teachers for a user's own plant: the one that they wrote, and beam MPC on their model."""
