"""Datasets and flight records: schemas, reading, writing and cards."""
