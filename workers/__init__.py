"""Pools, and the processes that serve and measure them."""
