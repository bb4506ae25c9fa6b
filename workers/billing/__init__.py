"""Prices, costs, caps and SLOs."""
