"""Starts the trainer's command. While this module is loaded, `import rlbuffers` loads no torch, so
`--help` and a mistyped setting are answered at once."""

from rlbuffers.training.cli import main

__all__ = ["main"]
