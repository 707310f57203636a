"""`capture(compile=True)`: records a call's operators, and has torch's Inductor fuse them."""
