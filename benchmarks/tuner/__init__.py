"""The tuner against its targets, on public traces and profiles."""
