"""The draw in Triton. `sequences` is the plan for those, and `jobs` divides up the gather."""
