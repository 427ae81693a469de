"""What the hooks have done in one process, for whoever reports on it."""

from collections import Counter

from onecopy.errors import warn

_warned: set[str] = set()


class Tally:
    """Counts events by their kind and by what they concern, such as ("hit", "cv2.imread")."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()

    def problem(self, message: str) -> None:
        """Say that something is left to run as it would without onecopy. Equal messages are said once."""
        if message not in _warned:
            _warned.add(message)
            warn(message)
