"""What the gateway accepts."""
