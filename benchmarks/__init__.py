"""Speed and memory, as ratios to peers in one run. Each module runs with `python -m`."""
