"""Queues, batch forming and autoscaling. Pure, so the gateway and the twin share it."""
