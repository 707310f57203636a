"""Speed and memory, as ratios to peers in one run. `python -m benchmarks` runs the suite."""
