"""Send arrivals to a running pool, for `demo` and `loadtest`."""
