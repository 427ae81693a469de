"""Users' text on its way to a terminal."""


def printable(text: object) -> str:
    """Spell out control characters, so that a name cannot move the cursor or change colours."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


class Explanation(str):
    """What an `explain()` returns: text that a notebook or prompt shows as lines, without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)
