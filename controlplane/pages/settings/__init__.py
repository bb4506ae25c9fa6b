"""The tabs of the Settings screen."""
