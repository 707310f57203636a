"""Compressed frames of real games, and camera images on a disk."""
