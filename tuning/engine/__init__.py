"""Findings, the twin, the planner and verdicts. Pure: no Django, no I/O, no clock."""
