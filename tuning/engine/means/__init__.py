"""The twin's check, and verdicts, for a server that reports only mean latency.

A mean cannot show that an SLO holds. It can show that the twin is right, and that a change made
things better or worse, and each reason says that this is what was compared.
"""

from tuning.engine.means.selfcheck import check_on_means
from tuning.engine.means.verdicts import guard_on_means, judge_on_means

__all__ = ["check_on_means", "guard_on_means", "judge_on_means"]
