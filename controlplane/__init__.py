"""Settings, pages, the REST API and commands: the thin edge of Batchwright."""
