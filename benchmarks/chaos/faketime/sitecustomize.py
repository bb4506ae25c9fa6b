"""libfaketime 0.9.10 shifts the deadline of Python's `time.sleep`, which then fails with EINVAL."""

import select
import time

time.sleep = lambda seconds: select.select([], [], [], seconds)
