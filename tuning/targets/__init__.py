"""The systems whose knobs a pool sets, one per kind of deployment."""
