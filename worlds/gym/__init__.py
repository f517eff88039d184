"""Gymnasium's LunarLander-v3, with hidden faults and a strict landing check."""
