"""Veto rules: a proposal in; the action to execute, and why, out."""
