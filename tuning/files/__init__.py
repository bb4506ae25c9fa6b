"""Traces, profiles and described mixes, read as people really save them."""
