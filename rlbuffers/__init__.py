"""A replay buffer for PyTorch: one pinned byte arena, one transfer, typed views."""
