"""Months, retention and alerts."""
