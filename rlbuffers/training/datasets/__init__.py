"""Reads the data that a run starts from, and refuses what it would misread."""
