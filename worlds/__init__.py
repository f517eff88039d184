"""Simulators, faults and landing checks."""
