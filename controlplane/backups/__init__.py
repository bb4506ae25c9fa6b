"""Every row of the database in one file, which restores on SQLite or PostgreSQL."""
