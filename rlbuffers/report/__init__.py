"""`rlbuffers-report`: from the folders of runs to a table and learning curves."""
