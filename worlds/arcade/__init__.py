"""The arcade lander: a point mass with a circular hull, nine actions, and five steps per second."""
