"""The models that a replica can hold. They know nothing of the link or of Django."""
