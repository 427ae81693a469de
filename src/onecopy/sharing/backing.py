"""What lies under an address. The kernel is asked, since every library wraps a mapping in its own way."""

import os
from bisect import bisect_right
from functools import cached_property
from typing import Literal

from onecopy.memory.inventory import names_a_segment

Backing = Literal["heap", "onecopy", "mapped"]


class Backings:
    """This process's mappings, as they were at the first question."""

    def at(self, address: int) -> Backing:
        index = bisect_right(self._mappings, address, key=lambda mapping: mapping[0]) - 1
        return self._mappings[index][2] if index >= 0 and address < self._mappings[index][1] else "heap"

    @cached_property
    def _mappings(self) -> list[tuple[int, int, Backing]]:
        found: list[tuple[int, int, Backing]] = []
        with open("/proc/self/maps", "rb") as lines:
            for line in lines:
                span, _, _, _, inode, *path = os.fsdecode(line).rstrip("\n").split(None, 5)
                if inode != "0":
                    start, end = (int(number, 16) for number in span.split("-"))
                    found.append((start, end, "onecopy" if path and names_a_segment(path[0]) else "mapped"))
        return found
