"""The managed pool beside other model servers. docs/benchmarks.md has the method."""
