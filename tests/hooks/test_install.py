"""`install` reaches every process below this one, and `uninstall` leaves no trace."""

import os
import sys

import pytest
from support import run
from support.hooked import FIRST_EPOCH, UNSERVED, States, states
from torch.utils.data import DataLoader, dataloader

import onecopy
from onecopy.hooks import session


def test_importing_patches_nothing_and_installing_imports_nothing():
    code = """
import os, sys, onecopy
before = dict(os.environ), list(sys.meta_path)
onecopy.install
assert before == (dict(os.environ), sys.meta_path)
onecopy.install().uninstall()
assert before == (dict(os.environ), sys.meta_path)
onecopy.install()
assert not {"numpy", "torch", "PIL", "cv2"} & set(sys.modules)
from support.hooked import DataLoader, States, states
print(set(states(DataLoader(States()))))
"""
    assert run("-c", code) == f"{{{FIRST_EPOCH}}}\n"


RANKS = """
import multiprocessing, os, pathlib, sys
import torch.multiprocessing as mp
import onecopy
from support.hooked import report_states

if __name__ == "__main__":
    os.dup2(1, 2)
    multiprocessing.set_forkserver_preload(["support.hooked"])
    for step in sys.argv[2:]:
        hooks = onecopy.install(directory="cache")
        if step == "out":
            hooks.uninstall()
        mp.start_processes(report_states, (".",), nprocs=2, start_method=sys.argv[1])
        print(step, {state for rank in "01" for state in eval(pathlib.Path("rank" + rank).read_text())})
"""


@pytest.mark.parametrize(
    "words", ["spawn in", "fork in", "forkserver out in", "forkserver in out"], ids=lambda words: words
)
def test_ranks_that_a_script_starts_follow_it_and_one_reports(words, tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    output = run("ranks.py", *words.split(), cwd=tmp_path)
    assert f"in {{{FIRST_EPOCH}}}" in output
    assert (f"out {{{UNSERVED}}}" in output) == ("out" in words)
    assert output.count("The loop over States at hooked.py") == 1


def test_uninstall_restores_all_and_lets_go_of_the_cache(install, tmp_path):
    def snapshot():
        kinds = DataLoader, dataloader._BaseDataLoaderIter, dataloader._DatasetKind
        return [dict(vars(kind)) for kind in kinds], dict(os.environ), list(sys.meta_path)

    before, hooks = snapshot(), install()
    running = iter(DataLoader(States()))
    assert next(running) == FIRST_EPOCH and snapshot() != before
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    hooks.uninstall()
    assert snapshot() == before
    assert set(states(running)) == set(states(DataLoader(States()))) == {UNSERVED}
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == []


def test_a_second_call_changes_the_options_that_it_names(install, tmp_path):
    first = install(max_bytes="1MB")
    states(DataLoader(States()))
    assert onecopy.install(directory=tmp_path / "other") is first
    assert session.current.files().store.segment.placement.max_bytes == 10**6
    assert [path for path in (tmp_path / "other").rglob("*") if path.is_file()]
    first.uninstall()
    assert set(states(DataLoader(States()))) == {UNSERVED}
    install()
    first.uninstall()
    assert set(states(DataLoader(States()))) == {FIRST_EPOCH}


def test_a_bad_option_installs_nothing():
    with pytest.raises(onecopy.ArgumentError, match="not a size"):
        onecopy.install(max_bytes="lots")
    assert session.current is None and "ONECOPY_RUN" not in os.environ
