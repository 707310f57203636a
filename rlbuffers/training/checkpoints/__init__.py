"""What a run keeps on disk, and how a run starts from it."""
