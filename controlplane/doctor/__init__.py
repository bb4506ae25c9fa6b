"""`batchwright doctor`: checks that only read, each of which says how to mend what it finds."""
