"""Wordings of instructions: what a task declares, and the sentences that are generated from that."""
