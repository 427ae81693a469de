"""`cache`, `memoize`, `once` and `loader=` agree on what makes two computations the same.

A way to hold a setting is a constructor's body and the body of a method that returns the setting. There `S`
is the setting and `RANK` a rank. The setting bears on sample 1 alone, which is no probe. Each call gives a
`version`, without which it would share nothing.
"""

import os
import sys
import textwrap
import types

import numpy as np
import omegaconf
import pytest

import onecopy

PROGRAM = """
import argparse, collections, dataclasses, enum, functools, io, logging, multiprocessing, operator, os
import importlib, pathlib, struct, sys, threading, types, weakref
import numpy as np, omegaconf, pandas, PIL.Image, pydantic, torch

GLOBAL, GLOBALS = S, {{"size": S, "rank": RANK}}

def helper(): return GLOBAL
def size_of(holder): return holder.size
def with_default(size=S): return size

def adding(size):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args): return function(*args) + size
        return wrapper
    return decorate

def with_size(function):
    @functools.wraps(function)
    def wrapper(self): return function(self) + size_of(self)
    return wrapper

def with_first_size(function):
    @functools.wraps(function)
    def wrapper(*args): return function(*args) + args[0].size
    return wrapper

class Adding:
    def __init__(self, function): functools.update_wrapper(self, function)
    def __call__(self): return self.__wrapped__() + GLOBAL

@Adding
def added(): return 0

@functools.wraps(np.load)
def named_as_numpys(): return GLOBAL

def tagged(): return tagged.size
tagged.size = S

class Model(pydantic.BaseModel):
    size: int = S

class Meta(type):
    size = property(lambda kind: GLOBAL)

class Array(np.ndarray): pass

class OfMeta(metaclass=Meta): pass

class Attributes(dict):
    __getattr__ = dict.__getitem__

ATTRIBUTES = Attributes(size=S)

class Holder:
    def __init__(self, config): self._config = config
    def __call__(self): return self._config.size
    @property
    def config(self): return self._config
    @property
    def doubled(self): return Config(2 * self._config.rank)

@dataclasses.dataclass
class Config:
    size: int
    rank: int = 0

class Slots:
    __slots__ = ("size",)
    def __init__(self, size): self.size = size

class Forgetful(Config):
    def __getstate__(self): return {{}}

class Writer(Config):
    def write(self, _): return self.size

class Callable(Config):
    def __call__(self): return self.size

class Class:
    size = S

class Base:
    def inherited(self): return self.size

class Source(Base):
    of_class = S

    def __init__(self):
        {constructor}

    def setting(self):
        {method}

    @property
    def by_property(self): return self.size
    @adding(S)
    def decorated(self): return 0
    @with_size
    def by_helper(self): return 0
    @with_first_size
    def by_args(self): return 0
    def inherited(self): return super().inherited()
    def __len__(self): return 40
    def __getitem__(self, index): return (int(self.setting()), -index)[index != 1]
    def load(self, path): return self[int(pathlib.Path(path).stem)]

source = Source()
"""

WAYS = {
    "attribute": ("self.size = S", "return self.size"),
    "private attribute": ("self.__size = S", "return self.__size"),
    "named as a log": ("self.use_log = S", "return self.use_log"),
    "named as a rank": ("self.max_rank = S", "return self.max_rank"),
    "named as a device": ("self.device = S", "return self.device"),
    "object with write": ("self.out = Writer(S)", "return self.out.write(0)"),
    "class attribute": ("pass", "return self.of_class"),
    "attribute of its type": ("pass", "return type(self).of_class"),
    "another class's attribute": ("pass", "return Class.size"),
    "class that it holds": ("self.kind = Class", "return self.kind().size"),
    "property": ("self.size = S", "return self.by_property"),
    "through super": ("self.size = S", "return self.inherited()"),
    "decorator": ("pass", "return self.decorated()"),
    "decorator that passes self on": ("self.size = S", "return self.by_helper()"),
    "decorator that looks into args": ("self.size = S", "return self.by_args()"),
    "decorator that is a class": ("pass", "return added()"),
    "function with a library's name": ("pass", "return named_as_numpys()"),
    "function's attribute": ("pass", "return tagged()"),
    "global that a text names": ("self.n = 'helper'", "return globals()[self.n]()"),
    "eval": ("self.n = 'helper'", "return eval(self.n)()"),
    "metaclass": ("pass", "return OfMeta.size"),
    "pydantic's default": ("pass", "return Model().size"),
    "dict with attributes": ("self.k = 'size'", "return ATTRIBUTES[self.k]"),
    "property that makes a config": ("self.h = Holder(Config(0, S))", "return self.h.doubled.size // 2"),
    "None or an object": ("self.c = Config(0) if S == 2 else None", "return 1 if self.c is None else 2"),
    "empty or not": ("self.c = omegaconf.OmegaConf.create([0] * (S - 1))", "return 2 if self.c else 1"),
    "thread's own": ("self.c = threading.local()\nself.c.size = S", "return self.c.size"),
    "event": ("self.c = multiprocessing.Event()\nif S == 2: self.c.set()", "return 1 + self.c.is_set()"),
    "view of a dict": ("self.c = {S: 0}.keys()", "return max(self.c)"),
    "read-only dict": ("self.c = types.MappingProxyType({0: S})", "return self.c[0]"),
    "struct": ("self.c = struct.Struct('B' * S)", "return self.c.size"),
    "weak proxy": ("self.kept = Config(S)\nself.c = weakref.proxy(self.kept)", "return self.c.size"),
    "frame's attrs": ("self.c = pandas.DataFrame()\nself.c.attrs['n'] = S", "return self.c.attrs['n']"),
    "image's info": ("self.c = PIL.Image.new('L', (1, 1))\nself.c.info['n'] = S", "return self.c.info['n']"),
    "command line": ("sys.argv = ['train', str(S)]", "return sys.argv[1]"),
    "variable in a path": (
        "os.environ['SIZE'], self.p = str(S), '$SIZE'",
        "return os.path.expandvars(self.p)",
    ),
    "OmegaConf with a gap": (
        "os.environ['SIZE'], self.k = str(S), 'size'\n"
        "self.c = omegaconf.OmegaConf.create({'size': '${oc.env:SIZE}', 'gap': '${nowhere}'})",
        "return self.c[self.k]",
    ),
    "getattr": ("self.size = S", "return getattr(self, 'size', 0)"),
    "getattr of a computed name": ("self.size, self.n = S, 'size'", "return getattr(self, self.n)"),
    "vars": ("self.size = S", "return vars(self)['size']"),
    "self given to a helper": ("self.size = S", "return size_of(self)"),
    "self given to a library": ("self.size = S", "return operator.attrgetter('size')(self)"),
    "alias": ("self.c = Config(S)", "c = self.c\nreturn c.size"),
    "alias that is assigned twice": ("self.c = Config(S)", "c = None\nc = self.c\nreturn c.size"),
    "either of two": ("self.a, self.b = None, Config(S)", "return (self.a or self.b).size"),
    "inner function": ("self.size = S", "def inner(): return self.size\nreturn inner()"),
    "comprehension": ("self.size = S", "return [self.size for _ in range(2)][1]"),
    "f-string": ("self.size = S", "return f'{self.size}'"),
    "global": ("pass", "return GLOBAL"),
    "global of a helper": ("pass", "return helper()"),
    "global dict": ("pass", "return GLOBALS['size']"),
    "default of a helper": ("pass", "return with_default()"),
    "closure": ("size = S\nself.get = lambda: size", "return self.get()"),
    "partial": ("self.get = functools.partial(abs, S)", "return self.get()"),
    "bound method": ("self.get = Writer(S).write", "return self.get(0)"),
    "callable object": ("self.get = Callable(S)", "return self.get()"),
    "dict": ("self.c = {'a': {'size': S}}", "return self.c['a'].get('size')"),
    "dict with a computed key": ("self.c, self.k = {'size': S}, 'size'", "return self.c[self.k]"),
    "a dict's order": ("self.c = {S: 0, 3 - S: 0}", "return self.c[1] + next(iter(self.c))"),
    "unpacked dict": ("self.c = {'size': S}", "return Config(**self.c).size"),
    "list of objects": ("self.c = [Config(S)]", "return self.c[0].size"),
    "set": ("self.c = {S}", "return max(self.c)"),
    "named tuple": ("self.c = collections.namedtuple('T', 'size')(S)", "return self.c.size"),
    "enum": ("self.c = enum.IntEnum('E', 'a b')(S)", "return self.c.value"),
    "slots": ("self.c = Slots(S)", "return self.c.size"),
    "left out of a pickle": ("self.c = [Forgetful(S)]", "return self.c[0].size"),
    "argparse": ("self.args = argparse.Namespace(size=S)", "return self.args.size"),
    "OmegaConf": ("self.c = omegaconf.OmegaConf.create({'a': {'size': S}})", "return self.c.a.size"),
    "OmegaConf's interpolation": (
        "self.c = omegaconf.OmegaConf.create({'n': S, 'a': {'size': '${n}'}}).a",
        "return dict(self.c)['size']",
    ),
    "array": ("self.c = np.full(3, S)", "return self.c[2]"),
    "tensor": ("self.c = torch.tensor(S)", "return self.c.item()"),
    "module's weight": (
        "self.c = torch.nn.Linear(1, 1, bias=False)\nself.c.weight.data.fill_(S)",
        "return self.c(torch.ones(1))",
    ),
    "frame": ("self.c = pandas.DataFrame({'n': [S]})", "return self.c.n.sum()"),
    "long table": ("self.c = [0] * 5000 + [S]", "return self.c[-1]"),
    "bytes in memory": ("self.c = io.BytesIO(bytes([S]))", "return self.c.getvalue()[0]"),
    "environment": ("os.environ['SIZE'] = str(S)", "return os.environ['SIZE']"),
    "getenv": ("os.environ['SIZE'] = str(S)", "return os.getenv('SIZE', 0)"),
    "computed variable": ("os.environ['SIZE'] = str(S)", "return os.environ['size'.upper()]"),
    "importlib": ("import helpers\nhelpers.SIZE = S", "return importlib.import_module('helpers').SIZE"),
    "attribute of an array": ("self.c = [np.zeros(1).view(Array)]\nself.c[0].n = S", "return self.c[0].n"),
    "inner import": ("import helpers\nhelpers.SIZE = S", "from helpers import size\nreturn size()"),
    "inner import of a module": ("import helpers\nhelpers.SIZE = S", "import helpers as h\nreturn h.SIZE"),
}

UNREAD_RANKS = {
    "attribute": ("self.size, self.rank = S, RANK", "return self.size"),
    "property": ("self.h = Holder(Config(S, RANK))", "return self.h.config.size"),
    "callable": ("self.transform = Holder(Config(S, RANK))", "return self.transform()"),
    "test for None": ("self.c = Config(S, RANK)", "return 0 if self.c is None else self.c.size"),
    "test for truth": ("self.c = Config(S, RANK)", "return self.c.size if self.c else 0"),
    "absent key": ("self.c = omegaconf.OmegaConf.create({'rank': RANK})", "return self.c.get('size', 1)"),
    "default variable": (
        "os.environ.update(SIZE='1', RANK=str(RANK))",
        "return os.environ.setdefault('SIZE', '')",
    ),
    "variable in a path": (
        "os.environ.update(SIZE='1', RANK=str(RANK))",
        "return os.path.expandvars('$SIZE')",
    ),
    "under any name": ("self.size, self.shard = S, RANK", "return self.size"),
    "global dict": ("pass", "return GLOBALS['size']"),
    "dataclass": ("self.c = Config(S, RANK)", "return self.c.size"),
    "argparse": ("self.args = argparse.Namespace(size=S, rank=RANK)", "return self.args.size"),
    "alias": ("self.c = Config(S, RANK)", "c = self.c\nreturn c.size"),
    "dict": ("self.c = {'size': S, 'rank': RANK}", "return self.c.get('size')"),
    "order of a dict that is read by key": ("self.c = {RANK: S, 1 - RANK: S}", "return self.c[len('a')]"),
    "OmegaConf": ("self.c = omegaconf.OmegaConf.create({'size': S, 'rank': RANK})", "return self.c.size"),
    "self given to a helper": ("self.size, self.rank = S, RANK", "return size_of(self)"),
    "config given to a helper": ("self.c = Config(S, RANK)", "return size_of(self.c)"),
    "through super": ("self.size, self.rank = S, RANK", "return self.inherited()"),
    "environment": ("os.environ.update(SIZE=str(S), RANK=str(RANK))", "return os.environ['SIZE']"),
    "logger": (
        "self.size, self.out = S, logging.getLogger(str(RANK))",
        "self.out.debug('')\nreturn self.size",
    ),
}


def with_cache(source, tmp_path):
    dataset = onecopy.cache(source, tmp_path.name, version=1, directory=tmp_path)
    return dataset, lambda: dataset[1]


def with_memoize(source, tmp_path):
    read = onecopy.memoize(source.__getitem__, version=1, directory=tmp_path)
    return read, lambda: read(1)


def with_once(source, tmp_path):
    build = onecopy.once(source.__getitem__, version=1, directory=tmp_path)
    return None, lambda: build(1)


def with_loader(source, tmp_path):
    rows = [(f"{number}.bin", 0) for number in range(40)]
    dataset = onecopy.ImageList(rows, tmp_path / "files", loader=source.load, version=1, directory=tmp_path)
    return dataset, lambda: dataset[1][0]


@pytest.fixture(params=[with_cache, with_memoize, with_once, with_loader])
def job(request, tmp_path, monkeypatch):
    """Runs a program with a setting, and returns sample 1 and whether that was there already."""
    (tmp_path / "helpers.py").write_text("def size():\n    return SIZE\n")
    (tmp_path / "files").mkdir()
    for number in range(40):
        (tmp_path / f"files/{number}.bin").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setenv("SIZE", "")
    monkeypatch.setenv("RANK", "")
    running = []

    def run(way, setting, rank=0):
        constructor, method = (textwrap.indent(body, " " * 8).strip() for body in way)
        module = types.ModuleType("program")
        monkeypatch.setitem(sys.modules, "program", module)
        vars(module).update(S=setting, RANK=rank)
        exec(PROGRAM.format(constructor=constructor, method=method), vars(module))
        del module.S, module.RANK
        before = set(tmp_path.glob("onecopy-*/*"))
        cached, read = request.param(module.source, tmp_path)
        running.append(read)
        stored = cached and onecopy.stats(cached).cached
        value = read()
        if cached is None:
            return value, before == set(tmp_path.glob("onecopy-*/*"))
        return value, onecopy.stats(cached).cached == stored > 0

    yield run
    sys.modules.pop("helpers", None)


@pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")
@pytest.mark.parametrize("way", WAYS)
def test_another_setting_gets_its_own_result_and_an_equal_one_shares(job, way):
    assert [job(WAYS[way], setting) for setting in (1, 2, 1)] == [(1, False), (2, False), (1, True)]


@pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")
@pytest.mark.parametrize("way", UNREAD_RANKS)
def test_a_rank_that_is_not_read_makes_no_second_copy(job, way):
    assert [job(UNREAD_RANKS[way], 1, rank) for rank in (0, 1)] == [(1, False), (1, True)]


def test_an_object_that_cannot_be_looked_into_is_not_shared(job):
    way = (
        "import sqlite3\nself.db = sqlite3.connect(':memory:')\nself.db.execute(f'pragma user_version={S}')",
        "return self.db.execute('pragma user_version').fetchone()[0]",
    )
    with pytest.warns(onecopy.OnecopyWarning, match="sqlite3.Connection"):
        assert [job(way, setting)[0] for setting in (1, 2, 1)] == [1, 2, 1]


@pytest.mark.filterwarnings("ignore::onecopy.OnecopyWarning")
@pytest.mark.parametrize(
    "way",
    [
        ("self.size = str(S)", "self.size = int(self.size)\nreturn self.size"),
        ("self.c, self.k = {'size': S}, 'rank'", "self.c[self.k] = 0\nreturn Config(**self.c).size"),
    ],
)
def test_a_setting_counts_though_the_load_changes_it(job, way):
    assert [job(way, setting)[0] for setting in (1, 2)] == [1, 2]


def test_only_code_that_a_load_reaches_counts(job):
    assert job(("self.size = S", "return self.size"), 1) == (1, False)
    assert job(("self.size = S + 0", "return self.size"), 1) == (1, True)
    assert job(("self.size = S", "return self.size + 1"), 1) == (2, False)


@pytest.mark.parametrize("wrap", [onecopy.memoize, onecopy.once])
def test_a_class_that_is_an_argument_counts_with_its_attributes_and_code(wrap, name):
    def size_of(kind):
        return kind.size + kind.more()

    def config(size, more):
        return type("Config", (), {"size": size, "more": staticmethod(more)})

    read = wrap(size_of, version=name)
    assert [read(config(1, lambda: 0)), read(config(2, lambda: 0)), read(config(1, lambda: 5))] == [1, 2, 6]


class Forgetful:
    def __init__(self, size):
        self.size = size

    def __getstate__(self):
        return {}


@pytest.mark.parametrize("wrap", [onecopy.memoize, onecopy.once])
def test_an_argument_counts_beyond_its_pickle(wrap, name, monkeypatch):
    def module(size):
        vars(found := types.ModuleType("config")).update(size=size)
        return found

    def interpolated(size):
        monkeypatch.setenv("SIZE", str(size))
        return omegaconf.OmegaConf.create({"size": "${oc.env:SIZE}"})

    read = wrap(lambda config: int(config.size), version=name)
    assert [read(make(size)) for make in (Forgetful, module, interpolated) for size in (1, 2)] == [1, 2] * 3


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return np.full(2, (self.scale([1, 2]) if callable(self.scale) else self.scale) if index == 1 else 0)


@pytest.mark.parametrize("settings", [(1, 2), (min, max)])
def test_kept_caches_with_equal_probes_and_other_settings_both_stay(settings, tmp_path):
    for expected in (0, 1):
        for scale, setting in zip((1, 2), settings):
            dataset = onecopy.cache(Scaled(setting), "train", keep=True, directory=tmp_path)
            assert (onecopy.stats(dataset).cached, dataset[1][0]) == (expected, scale)
            dataset.close()
    assert len(os.listdir(next(tmp_path.iterdir()))) == 2
