"""Captures a function once and replays it: as a CUDA graph, or as its like on the CPU."""
