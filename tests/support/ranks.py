"""Real ranks on gloo over loopback. They are forked, because importing torch takes seconds."""

import multiprocessing
import os
import socket
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import onecopy
from onecopy import OnecopyError

DIED = "died"


def launch(count, function, *, group_timeout_seconds=60, init=True, **variables):
    """Return what `function(rank)` gave on each rank: its result, its OnecopyError, or DIED."""
    for name in onecopy.__all__:  # They load on first use, which every rank would pay for.
        getattr(onecopy, name)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def main(rank, pipe):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", CUDA_VISIBLE_DEVICES="")
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), **variables)
        torch.set_num_threads(1)
        try:
            if init:
                dist.init_process_group("gloo", timeout=timedelta(seconds=group_timeout_seconds))
            pipe.send((function(rank), None))
        except OnecopyError as error:
            pipe.send((error, None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))

    context, started = multiprocessing.get_context("fork"), []
    try:
        for rank in range(count):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=main, args=(rank, theirs))
            process.start()
            theirs.close()
            started.append((process, ours))
        outcomes = [_outcome(pipe) for _, pipe in started]
    finally:
        for process, _ in started:
            process.join(5)
            process.kill()
    assert not any(crash for _, crash in outcomes), "\n".join(crash for _, crash in outcomes if crash)
    return [result for result, _ in outcomes]


def succeed(count, function, **options):
    results = launch(count, function, **options)
    assert not any(isinstance(result, OnecopyError) or result == DIED for result in results), results
    return results


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except OnecopyError as error:
        return str(error)
    return "no error"


def _outcome(pipe):
    try:
        return pipe.recv() if pipe.poll(90) else (None, "a rank hangs")
    except EOFError:
        return DIED, None
