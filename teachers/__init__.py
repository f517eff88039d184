"""Planners, feedback laws and estimators."""
