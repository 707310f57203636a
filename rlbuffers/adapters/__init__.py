"""One module for each outside trainer or data format. Each imports only its own library."""
