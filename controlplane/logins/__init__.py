"""Logging in and out: with a password, throttled, or through an OIDC provider."""
