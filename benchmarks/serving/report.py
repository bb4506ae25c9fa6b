"""One line of the results, and the notes that go under them."""

import sys
from typing import NamedTuple


class Row(NamedTuple):
    measure: str
    target: str
    result: str
    is_met: bool | None = None  # None for a figure that is only reported.

    def __str__(self) -> str:
        verdict = {True: "met", False: "MISSED", None: ""}[self.is_met]
        return f"| {self.measure} | {self.target} | {self.result} | {verdict} |"


def tell(progress: str) -> None:
    print(f"  {progress}", file=sys.stderr, flush=True)
