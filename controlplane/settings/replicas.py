"""Where models may come from, and how replicas run on this host."""
