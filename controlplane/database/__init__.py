"""The database as a whole: its PostgreSQL backend, and keeping its tables up to date."""
