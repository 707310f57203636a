"""The replay buffer: what it stores, how it is written, and the ways to draw from it."""
