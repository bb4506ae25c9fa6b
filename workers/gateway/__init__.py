"""The ASGI app that takes inference requests."""
