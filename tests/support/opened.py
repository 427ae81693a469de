"""Files for the tests of `onecopy.open`, and what it has fetched of them."""

import numpy as np


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).bytes(nbytes)


def take_downloads(server):
    """Return the path and range of each GET of a file since the last call."""
    requests, server.requests[:] = list(server.requests), []
    gets = (each for each in requests if each["REQUEST_METHOD"] == "GET")
    return [(each["PATH_INFO"], each.get("HTTP_RANGE")) for each in gets if "." in each["PATH_INFO"]]


def bytes_of(downloads):
    ranges = (span.removeprefix("bytes=").split("-") for _, span in downloads)
    return sum(int(last) + 1 - int(first) for first, last in ranges)
