"""Telling a dataset that always resizes a file alike from one that draws its sizes."""

from __future__ import annotations

_ENOUGH = 8  # resizes that follow one rule


class Resizes:
    """The rules that all resizes so far have followed, such as that the shorter side is 256."""

    def __init__(self) -> None:
        self._rules: set[object] | None = None
        self._count = 0

    def is_regular(self, before: tuple[int, int], after: tuple[int, int]) -> bool:
        """Take note of one more."""
        scale = round(max(after) / max(before), 2)
        rules: set[object] = {
            ("short", min(after)),
            ("long", max(after)),
            ("scale", scale),
            *enumerate(after),
        }
        self._rules, self._count = rules if self._rules is None else self._rules & rules, self._count + 1
        return bool(self._rules) and self._count >= _ENOUGH
