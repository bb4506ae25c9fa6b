"""Figures and names as they read in a sentence."""

from collections.abc import Iterable

_NAMES_SHOWN = 10


def ms(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 10 else f"{value:.2g} ms"


def percent(value: float) -> str:
    """Rounded down, so that a missed 99% never reads as 99%."""
    return f"{int(value * 10 + 1e-9) / 10:g}%"


def counted(count: float, noun: str) -> str:
    shown = f"{count:,.1f}".removesuffix(".0")
    return f"{shown} {noun}" if shown == "1" else f"{shown} {noun}s"


def listed(names: Iterable[str]) -> str:
    shown = list(names)
    if len(shown) > _NAMES_SHOWN + 1:
        shown[_NAMES_SHOWN:] = [f"{len(shown) - _NAMES_SHOWN} others"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
