"""Many steps at once: arrays as people have them, and the episodes of another buffer."""
