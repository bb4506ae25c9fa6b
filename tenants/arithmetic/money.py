"""Money is a whole number of billionths of a dollar ("nusd"), so that sums are exact."""

from collections.abc import Hashable, Mapping
from decimal import Decimal
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

PLACES = 9


def usd(nusd: int) -> Decimal:
    return Decimal(nusd).scaleb(-PLACES)


def to_nusd(amount: Decimal) -> int:
    return int(amount.scaleb(PLACES))


def per_1000(nusd: int, count: int) -> Decimal | None:
    """None when there is nothing to divide by: no data is not zero."""
    return usd(nusd * 1000 // count) if count else None


def apportion(total: int, weights: Mapping[K, int]) -> dict[K, int]:
    """Parts of `total` in proportion to `weights`, which sum to it exactly unless all are 0."""
    whole = sum(weights.values())
    parts, so_far, given = {}, 0, 0
    for key, weight in weights.items():
        so_far += weight
        parts[key] = total * so_far // whole - given if whole else 0
        given += parts[key]
    return parts
