"""Notice what needs a person, and tell them once."""
