"""`msr serve`: the process around the application."""
