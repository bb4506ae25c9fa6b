"""Start, watch and stop the processes that make up a running Batchwright."""
