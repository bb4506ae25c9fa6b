"""What the commands print and write for people to read."""
