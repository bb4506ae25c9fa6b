"""The replica process. It imports no Django."""
