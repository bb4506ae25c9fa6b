"""The hosts and gateways of an installation: who is up, and who serves what."""
