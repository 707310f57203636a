"""Where things lie in memory: in a row, in the index, in the priority tree, and in a batch."""
