import logging
import os
import pickle
import random
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import run
from torchvision import transforms

from onecopy import OnecopyError, OnecopyWarning, RandomSourceError, SharedList, once, share
from onecopy.memory.inventory import inventory
from onecopy.memory.stores.blob import is_shared

LOG = logging.getLogger(__name__)
LOCK = threading.Lock()
SCALE = 1


def draw():
    """Return what no other build does, without moving a generator."""
    return os.urandom(8)


def script(tmp_path, text):
    (tmp_path / "script.py").write_text("import os, sys, onecopy\n" + text)
    return [sys.executable, str(tmp_path / "script.py")]


def test_a_call_is_known_by_its_arguments_and_the_plain_values_it_reads(name, monkeypatch):
    def make(offset):
        @once(version=1)
        def build(tag, size=2, **options):
            with LOCK:
                LOG.debug("building")
            return draw(), size * SCALE + offset

        return build

    first = make(0)(name)
    assert make(0)(name) == make(0)(size=2, tag=name) == first
    assert make(0)(name, a=1, b={2, 3}) == make(0)(name, b={3, 2}, a=1) != first
    assert (make(0)(name, 3)[1], make(5)(name)[1]) == (3, 7)
    monkeypatch.setitem(globals(), "SCALE", 10)
    assert make(0)(name)[1] == 20


def test_source_version_and_transforms_count(name):
    assert (once(lambda _: 1)(name), once(lambda _: 2)(name)) == (1, 2)
    build = once(lambda *_: draw())
    assert (
        build(name, transforms.Resize(8))
        == build(name, transforms.Resize(8))
        != build(name, transforms.Resize(9))
    )
    assert once(draw, version=name)() == once(draw, version=name)() != once(draw, version=name + "2")()


def test_a_cell_that_runs_again_computes_afresh_and_the_old_result_goes(name):
    def cell():
        build = once(lambda tag: draw())
        assert build(name) == build(name)
        return build(name)

    assert len({cell() for _ in range(3)}) == 3
    mine = [entry for entry in inventory() if "runs_again" in entry.name and os.getpid() in entry.pids]
    assert len(mine) == 1


@pytest.mark.filterwarnings("ignore:.*starts afresh")
def test_two_wrappers_and_a_copy_each_keep_their_result():
    first, second = once(draw), once(draw)
    results = first(), second()
    assert (first(), second()) == results and results[0] != results[1]
    assert pickle.loads(pickle.dumps(first))() == results[0]


def test_a_folder_that_has_changed_is_read_again(tmp_path):
    listing = once(lambda root: (sorted(os.listdir(root)), Path(root, "labels").read_text(), draw()))
    (tmp_path / "labels").write_text("cat")
    assert listing(tmp_path) == listing(tmp_path)
    (tmp_path / "new").touch()
    assert listing(tmp_path)[0] == ["labels", "new"]
    (tmp_path / "labels").write_text("dog")
    assert listing(tmp_path)[1] == "dog"


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_function_that_changes_its_arguments_runs_as_written(is_lazy):
    def rows(classes):
        classes["cat"] = 0
        yield 7

    build, tables = once(rows if is_lazy else lambda classes: list(rows(classes))), [{}, {}, {}]
    with pytest.warns(OnecopyWarning, match="changes its arguments") as caught:
        assert [list(build(classes)) for classes in tables] == [[7]] * 3
    assert tables == [{"cat": 0}] * 3 and len(caught) == 1


def test_ranks_compute_once_and_another_job_afresh(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, sys, onecopy, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "build = onecopy.once(lambda: os.urandom(8).hex())\n"
        "os.write(1, f'{build()} '.encode())\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    first, second = run(tmp_path / "rank.py", ranks=2).split()
    assert first == second
    command = script(tmp_path, "print(onecopy.once(os.urandom)(8).hex(), flush=True); sys.stdin.read()")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() != subprocess.check_output(command, input=b"")


def test_cache_clear_lets_go(name):
    build = once(draw, version=name)
    first = build()
    build.cache_clear()
    assert build() != first


@pytest.mark.parametrize("spell", [str, np.str_, lambda path: path])
def test_a_changed_file_is_read_again(tmp_path, spell):
    path = tmp_path / "a.npy"
    for size in (3, 4):
        np.save(path, np.arange(size))
        array = once(np.load)(spell(path))
        assert is_shared(array) and array.tolist() == list(range(size))


def test_a_relative_folder_is_the_one_in_the_working_directory(tmp_path, monkeypatch):
    for place in "ab":
        (tmp_path / place / "data" / place).mkdir(parents=True)
        monkeypatch.chdir(tmp_path / place)
        assert once(os.listdir)("data") == [place]


def test_a_function_that_writes_a_file_it_names_is_warned_of(tmp_path):
    (path := tmp_path / "log").touch()
    with pytest.warns(OnecopyWarning, match="changed while"):
        once(lambda log: log.write_text("built"))(path)


def test_a_trusted_pickle_loads_knowingly(tmp_path):
    np.save(tmp_path / "a.npy", np.array([("a.jpg", 1)], object))
    assert once(np.load)(tmp_path / "a.npy", allow_pickle=True).tolist() == [["a.jpg", 1]]


def test_a_result_is_shared_whole_with_its_aliases(name):
    def build(tag):
        rows = share([(tag, i) for i in range(600)])
        return SimpleNamespace(rows=rows, same=rows, labels=rows.column(1), pixels=np.ones(9999), small=[1])

    result = once(build)(name)
    assert result.rows is result.same and result.rows[599] == (name, 599) and result.labels[599] == 599
    assert is_shared(result.pixels) and type(result.small) is list
    assert isinstance(once(lambda tag: (tag for _ in range(3)))(name), SharedList)


def test_a_local_class_and_the_lambdas_given_to_it_come_back(name):
    class Photos:
        def __init__(self, tag, transform):
            self.rows, self.transform = [tag] * 600, transform

    photos = once(Photos)(name, transforms.Lambda(lambda x: x + 1))
    assert type(photos) is Photos and is_shared(photos.rows) and photos.transform(1) == 2
    assert type(Photos(name, None).rows) is list


@pytest.mark.parametrize("value", [threading.Lock(), object(), (x for x in "a"), {"inner": sys.__stdin__}])
def test_an_argument_with_no_stable_form_is_refused_by_name(value):
    with pytest.raises(OnecopyError, match="argument 'handle'"):
        once(lambda handle: 1)(value)


def test_results_that_cannot_be_shared_and_errors_of_the_function_itself(name):
    def broken(tag):
        yield tag
        raise TypeError("the user's own")

    def endless(tag):
        return once(endless)(tag)

    with pytest.raises(TypeError, match=r"^the user's own$"):
        once(broken)(name)
    with pytest.raises(OnecopyError, match=r"result of.*lock"):
        once(lambda _: threading.Lock())(name)
    with pytest.raises(OnecopyError, match="calls itself"):
        once(endless)(name)


def test_random_draws_are_refused_unless_allowed(name):
    def shuffled(tag):
        yield random.random()

    state = random.getstate()
    with pytest.raises(RandomSourceError, match="allow_random=True"):
        once(shuffled)(name)
    assert random.getstate() == state
    frozen = once(allow_random=True)(shuffled)
    assert frozen(name) == frozen(name)


def test_a_wrapped_library_function_pickles():
    assert pickle.loads(pickle.dumps(once(np.arange)))(3).tolist() == [0, 1, 2]


TAKEOVER = """
@onecopy.once
def build(tag):
    print("building", flush=True)
    if sys.stdin.readline() == "raise\\n":
        raise ValueError(tag)
    return [os.getpid()]

print("calling", flush=True)
print(build(sys.argv[1])[0], flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("end", ["kill", "raise", "finish"])
def test_one_process_builds_and_the_next_takes_over_if_it_fails(tmp_path, name, end):
    command = [*script(tmp_path, TAKEOVER), name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
    pipes["env"] = {**os.environ, "ONECOPY_JOB": name}
    with subprocess.Popen(command, **pipes) as first:
        assert [first.stdout.readline(), first.stdout.readline()] == [b"calling\n", b"building\n"]
        with subprocess.Popen(command, **pipes) as second:
            assert second.stdout.readline() == b"calling\n"
            first.kill() if end == "kill" else first.stdin.write(f"{end}\n".encode())
            words = second.communicate(b"finish\n")[0].decode().split()
        first.communicate()
    assert words == ([str(first.pid)] if end == "finish" else ["building", str(second.pid)])


SPAWNED = """
import multiprocessing, pickle

class Base:
    def __init__(self, tag):
        self.rows = [(tag, os.getpid())] * 600

@onecopy.once
class Decorated(Base):
    def __init__(self, tag):
        super(Decorated, self).__init__(tag)

class Rebound(Base):
    pass

Rebound = onecopy.once(Rebound)

@onecopy.once
def build(tag):
    return Base(tag)

def child(maker, sent, tag, parent):
    for data in (sent, maker(tag)):
        assert isinstance(data.rows, onecopy.SharedList) and data.rows[0] == (tag, parent)
        assert type(pickle.loads(pickle.dumps(data))) is type(sent)

if __name__ == "__main__":
    tag = sys.argv[1]
    assert isinstance(Decorated(tag), Decorated) and isinstance(Rebound(tag), Rebound)
    for maker in (Decorated, Rebound, build, onecopy.once(Base)):
        arguments = maker, maker(tag), tag, os.getpid()
        process = multiprocessing.get_context("spawn").Process(target=child, args=arguments)
        process.start()
        process.join()
        print(process.exitcode)
"""


def test_definitions_in_the_main_script_are_the_same_in_a_spawned_child(tmp_path, name):
    assert subprocess.check_output([*script(tmp_path, SPAWNED), name], text=True).split() == ["0"] * 4


KEPT = """
@onecopy.once(version=sys.argv[1], keep=sys.argv[3] == "keep")
def build(split):
    return {"token": os.urandom(8).hex(), "rows": onecopy.share([split] * 20_000)}

result = build(sys.argv[2])
print(result["token"], result["rows"][-1])
"""


def test_a_kept_result_serves_later_runs_until_a_new_version_replaces_it(tmp_path):
    command, home = script(tmp_path, KEPT), str(tmp_path / "kept")

    def job(*arguments):
        return subprocess.check_output([*command, *arguments], env={**os.environ, "ONECOPY_DIR": home})

    def kept():
        return [(entry.name, entry.kind) for entry in inventory(home) if (entry.path or "").startswith(home)]

    train = job("1", "train", "keep")
    assert job("1", "val", "keep").endswith(b"val\n")
    assert job("1", "train", "") == train
    assert kept() == [("__main__.build", "once")] * 2
    assert job("2", "train", "keep") != train
    assert len(kept()) == 1


NAMESAKE = """
import argparse

class Namespace(argparse.Namespace):
    pass

shared = onecopy.once(argparse.Namespace)(rows=[1] * 600)
print(type(shared.rows).__name__, type(argparse.Namespace(rows=[1] * 600).rows).__name__)
"""


def test_a_library_class_is_left_alone_by_a_script_that_has_one_of_the_same_name(tmp_path):
    assert subprocess.check_output(script(tmp_path, NAMESAKE), text=True).split() == ["SharedList", "list"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the syntax of type parameters")
def test_a_decorated_class_with_type_parameters_stays_a_class(tmp_path):
    text = "@onecopy.once\nclass Rows[T]: pass\nprint(isinstance(Rows, type))"
    assert subprocess.check_output(script(tmp_path, text), text=True).split() == ["True"]
