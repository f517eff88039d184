"""Model predictive shielding for a user's plant. docs/plant-shield.md describes the method."""
