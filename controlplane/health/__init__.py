"""Whether the web process is alive and ready, and what it answers without its database."""
