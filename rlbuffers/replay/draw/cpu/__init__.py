"""The draw in Numba. `batch` runs the plan and the gather on a team of threads."""
