"""Controllers for the arcade lander."""
