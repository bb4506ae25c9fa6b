"""Real faults under steady load: see docs/reliability.md."""
