"""Reading people's files, and turning their records into rows."""
