"""Make and recognise inference keys and API tokens."""

import hashlib
import secrets


def new_secret(kind: str) -> str:
    """`kind` starts the secret, so that a person or a scanner can tell what leaked."""
    return f"{kind}_{secrets.token_urlsafe(32)}"


def digest(secret: str) -> str:
    # A fast hash is enough: the secret is 256 random bits, so there is nothing to guess.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
