"""Steps that travel between processes: their format, and the kernels that write and read it."""
