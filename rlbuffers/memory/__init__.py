"""Fields, their layout in bytes, pinned memory, and moving many tensors in one copy."""
