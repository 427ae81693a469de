import os
import signal

from onecopy.system.forking import Lost, NeedsParent, map_in_child


def test_a_call_that_spins_or_crashes_is_lost_and_the_next_is_still_made():
    def work(item):
        while item == "spin":
            pass
        if item == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return len(item)

    first, spun, crashed, raised, last = map_in_child(work, ["a", "spin", "crash", 0, "abc"], most_seconds=1)
    assert (first, spun, last) == (1, Lost("hung for 1 s"), 3) and isinstance(raised, NeedsParent)
    assert crashed == Lost("ended its process with SIGKILL")
