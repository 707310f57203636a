"""What the benchmarks share: workloads, peers, timing, and the report."""
