"""Writing results as JSON lines or as a table."""
