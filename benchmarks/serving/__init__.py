"""The managed pool beside other model servers. docs/benchmarks-serving.md has the method."""
