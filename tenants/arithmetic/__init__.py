"""SLO, cost and percentile arithmetic. Pure: no Django, no I/O, no clock."""
