"""SQL tables and queries as records, and tables as the place for results."""
