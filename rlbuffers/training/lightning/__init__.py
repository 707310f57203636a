"""Lightning drives a `Run`, so that `trainer.*`, callbacks, loggers and launchers work with it."""
