"""Checks a run's config, and turns its parts into objects."""
