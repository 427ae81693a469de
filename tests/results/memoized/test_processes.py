"""`memoize` across workers, ranks and runs."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import run, start
from support.readers import Decorated, Reader
from torch.utils.data import DataLoader

import onecopy


@pytest.mark.parametrize(
    ("method", "kind"), [("fork", Reader), ("fork", Decorated), ("spawn", Decorated), ("forkserver", Reader)]
)
def test_a_second_epoch_touches_no_file_and_draws_anew(method, kind, tmp_path):
    dataset = kind(tmp_path).create()
    if kind is Reader:
        dataset.load = onecopy.memoize(dataset.load)
    loader = DataLoader(dataset, 12, num_workers=1, multiprocessing_context=method)
    (first,) = loader
    for path in dataset.paths:
        Path(path).unlink()
    (second,) = loader
    assert first.long()[:, 0].tolist() == second.long()[:, 0].tolist() == list(range(12))
    # A check of the first hit tries to read.
    assert not first.equal(second) and set((dataset.reads() - Counter({"0.txt": 3})).values()) == {1}


def test_unrelated_ranks_hold_one_copy(tmp_path):
    reader = Reader(tmp_path).create()
    (tmp_path / "rank.py").write_text(
        "import sys, onecopy, torch.distributed as dist\n"
        "from support.readers import Reader\n"
        "dist.init_process_group('gloo')\n"
        "reader = Reader(sys.argv[1]); reader.rank = dist.get_rank()\n"
        "load = onecopy.memoize(reader.load)\n"
        "dist.barrier()\n"
        "for turn in (reader.rank, 1 - reader.rank):\n"
        "    assert [load(path)[0] for path in reader.paths[turn::2]] == list(range(turn, 12, 2))\n"
        "    dist.barrier()\n"
        "assert onecopy.stats(load).cached == 12\n"
        "dist.destroy_process_group()\n"
    )
    run(tmp_path / "rank.py", tmp_path, ranks=2)
    assert reader.reads().total() == 12 + 2  # Each rank checks its first hit.


JOB = """if True:
    import os, pickle, sys, numpy, onecopy
    from pathlib import Path
    def own(path):
        return numpy.load(path)
    reads = [onecopy.memoize(own), onecopy.memoize(own, version=1), onecopy.memoize(numpy.load)]
    if (saved := Path(sys.argv[1] + ".pickle")).exists():
        reads.append(pickle.loads(saved.read_bytes()))
    print(*[read._count_()[0] for read in reads], flush=True)
    [read(sys.argv[1]) for read in reads]
    saved.write_bytes(pickle.dumps(reads[0]))
    print("saved", flush=True)
    sys.stdin.read()
"""


def test_another_job_shares_only_versions_and_readers(tmp_path):
    np.save(tmp_path / "a.npy", 1)
    command = [sys.executable, "-W", "ignore", "-c", JOB, tmp_path / "a.npy"]
    options = {"text": True, "env": {**os.environ, "ONECOPY_DIR": str(tmp_path)}}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as first:
        assert [first.stdout.readline(), first.stdout.readline()] == ["0 0 0\n", "saved\n"]
        assert subprocess.check_output(command, input="", **options) == "0 1 1 0\nsaved\n"


def test_without_inotify_a_rewritten_file_is_still_served_new(tmp_path):
    program = """if True:
        import ctypes, errno, sys, warnings, pathlib, onecopy
        from onecopy.system import inotify
        def refuse(flags):
            ctypes.set_errno(errno.EMFILE)
            return -1
        inotify.libc.inotify_init1, path = refuse, pathlib.Path(sys.argv[1])
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            read = onecopy.memoize(pathlib.Path.read_text)
            for text in "abc":
                path.write_text(text)
                print(read(path), read(path))
        print(read._count_()[0], *[each.message for each in said])
    """
    output = run("-c", program, tmp_path / "a")
    assert output.split()[:7] == list("aabbcc1") and output.count("no inotify instances") == 1


def test_a_kept_cache_serves_later_runs_and_follows_files_and_code(tmp_path):
    reader, kept = Reader(tmp_path, 3).create(), tmp_path / "kept"

    def job(expression):
        program = f"""if True:
            import sys, onecopy
            @onecopy.memoize(keep=True, allow_random=True, directory={str(kept)!r})
            def load(path):
                print("read", end=" ")
                return {expression}
            print(sum(map(load, sys.argv[1:])), "torch" in sys.modules)
        """
        return run("-c", program, *reader.paths).split()

    plain = "int(open(path).read())"
    assert [job(plain), job(plain)] == [["read"] * 3 + ["3", "False"], ["3", "False"]]
    Path(reader.paths[0]).write_text("10")
    assert job(plain) == ["read", "13", "False"]
    assert job(f"2 * {plain}") == ["read"] * 3 + ["26", "False"]
    assert len(list(kept.glob("*/*"))) == 1
    listing = json.loads(run("-m", "onecopy", "ls", "--json", "--directory", kept))
    assert "__main__.load" in json.dumps(listing)
    shutil.rmtree(kept)


def test_share_does_not_warn_of_what_memoize_knows_about_many_folders(tmp_path):
    script = """
        import os, sys, types, warnings, onecopy

        warnings.simplefilter("error", onecopy.OnecopyWarning)
        dataset = types.SimpleNamespace(exists=onecopy.memoize(os.path.exists), rows=list(range(5000)))
        for number in range(4000):
            dataset.exists(f"{sys.argv[1]}/{number}/frame.png")
        print(onecopy.share(dataset).rows[7])
    """
    assert start(script, tmp_path).communicate()[0] == "7\n"
