"""What callers can ask of the gateway, one protocol to a file."""
