"""How names and figures are written for people."""

from __future__ import annotations

import math


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a model cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def size(count: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def milliseconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f} ms" if value < 1 else f"{value:.1f} ms"


def decibels(value: float | None) -> str:
    if value is None:
        return "-"
    if math.isinf(value):
        return "exact" if value > 0 else "no match"
    return f"{value:.1f} dB"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def nats(divergence: float | None) -> str:
    return "-" if divergence is None else f"{divergence:.2g}"


def some(names: list[str], shown: int = 2) -> str:
    rest = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {rest} more" if rest > 0 else "")


def gain(before: float | None, after: float | None, better: str, worse: str) -> str:
    """A ratio such as "3.9x smaller"; empty if a side was not measured."""
    if not before or not after:
        return ""
    return f"{before / after:.2f}x {better}" if after <= before else f"{after / before:.2f}x {worse}"
