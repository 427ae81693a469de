"""`memoize` in one process: what makes a key, what is stored, and bad input."""

import copy
import cProfile
import functools
import io
import itertools
import os
import pickle
import random
import threading
import types
import uuid
from pathlib import Path

import cv2
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageSequence
from support import photo
from support.readers import Decorated, Reader, read_text
from torchvision import transforms

import onecopy
from onecopy import OnecopyError, OnecopyWarning, stats
from onecopy.identity import file_changes

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning", "ignore:.*starts afresh")


def memoize(function, **options):
    """Gives each use a cache of its own."""
    return onecopy.memoize(function, version=uuid.uuid4().hex, **options)


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path).create()


def test_a_librarys_function_is_read_once_and_each_result_is_the_callers(folder):
    read, path = memoize(cv2.imread), str(next(folder.glob("*/*")))
    expected = cv2.imread(path)
    read(path)[:] = 0
    assert read(path, cv2.IMREAD_GRAYSCALE).ndim == 2
    os.remove(path)
    read(path)[:] = 0
    assert np.array_equal(read(path), expected)
    assert stats(read).cached == 2 and expected.nbytes < stats(read).nbytes < 2 * expected.nbytes


def test_equal_calls_are_one_entry_and_unequal_values_are_not():
    show = memoize(lambda value, other=2, *, last=3: repr((value, other, last)))
    assert show(1) == show(1, 2) == show(value=1, last=3) and stats(show).cached == 1
    values = [
        1.0,
        True,
        "1",
        b"1",
        (1,),
        [1],
        {1: 1},
        {1},
        None,
        np.int64(1),
        np.ones(1),
        torch.ones(1),
        Path("1"),
    ]
    for _ in range(2):
        assert [show(value) for value in values] == [repr((value, 2, 3)) for value in values]
    assert stats(show).cached == 1 + len(values)


def test_a_method_counts_the_attributes_that_its_code_reads(reader, tmp_path):
    reader.load = onecopy.memoize(reader.load, version=str(tmp_path))
    path = reader.paths[3]
    assert reader.load(path)[0] == 3
    other = Reader(tmp_path)
    reader.rank = other.rank = 5
    assert reader.load(path)[0] == onecopy.memoize(other.load, version=str(tmp_path))(path)[0] == 3
    reader.scale = 2
    assert reader.load(path)[0] == 6
    reader.scale = 1
    assert reader.load(path)[0] == 3 and stats(reader.load).cached == 2


@pytest.mark.parametrize("length", [5, 5000])
@pytest.mark.parametrize(
    "kind", [list, np.array, torch.tensor, pd.Series, pd.DataFrame, lambda v: dict(enumerate(v))]
)
def test_a_table_that_is_edited_in_place_is_followed(kind, length):
    class Labels:
        def load(self, index):
            return int(np.asarray(getattr(self.table, "iloc", self.table)[index]).item())

    labels = Labels()
    labels.table, load = kind(list(range(length))), memoize(labels.load)
    assert load(2) == load(2) == 2 and stats(load).cached == 1
    getattr(labels.table, "iloc", labels.table)[2] = 7
    assert load(2) == 7


def test_a_row_that_a_label_selects_is_followed():
    frame = pd.DataFrame({"label": [1, 2]}, index=["cat", "dog"])
    load = memoize(lambda name: int(frame.loc[name, "label"]))
    assert load("dog") == load("dog") == 2
    frame.loc["dog", "label"] = 7
    assert load("dog") == 7


def test_a_weight_that_is_edited_through_data_is_followed():
    weight = torch.nn.Parameter(torch.ones(1))
    scale = memoize(lambda number: number * weight.item())
    assert scale(3) == scale(3) == 3
    weight.data.mul_(2)
    assert scale(3) == 6


def test_a_sparse_tensor_counts_by_its_content():
    def row_of(graph):
        return onecopy.memoize(lambda index: graph[index].to_dense().tolist())

    readers = [row_of((torch.eye(2) * weight).to_sparse()) for weight in (1, 2)]
    assert [read(0) for read in readers * 2] == [[1, 0], [2, 0]] * 2


def test_a_call_that_moves_an_iterator_on_is_not_stored():
    turns = itertools.cycle("ab")
    take = memoize(lambda _: next(turns))
    with pytest.warns(OnecopyWarning, match="reads turns"):
        assert [take(0) for _ in range(3)] == ["a", "b", "a"]


def test_globals_closures_nested_settings_and_steps_count():
    config, offset = types.SimpleNamespace(size=4, rank=0), [0]
    steps = transforms.Compose([transforms.Resize((2, 2))])
    load = memoize(lambda index: (config.size, offset[0], steps(photo(index)).width))
    assert load(0) == (4, 0, 2)
    config.rank = 1
    assert load(0) == (4, 0, 2) and stats(load).cached == 1
    config.size = 5
    assert load(0) == (5, 0, 2)
    offset[0] = 1
    assert load(0) == (5, 1, 2)
    steps.transforms[0].size = (3, 3)
    assert load(0) == (5, 1, 3)


def test_steps_of_monai_and_albumentations_that_draw_nothing(tmp_path):
    from albumentations import Resize
    from monai.transforms import LoadImage

    np.save(path := tmp_path / "volume.npy", np.ones((3, 3, 3)))
    resize, read = Resize(8, 8), memoize(LoadImage())
    load = memoize(lambda side: resize(image=np.zeros((side, side), np.uint8))["image"])
    for side in (20, 30, 20):
        assert load(side).shape == (8, 8) and read(path).sum() == 27
    assert (stats(load).cached, stats(read).cached) == (2, 1)


def test_a_series_and_its_frame_are_two_arguments():
    import pandas as pd

    dimensions, series = memoize(lambda table: table.ndim), pd.Series([1], name="a")
    assert (dimensions(series), dimensions(series.to_frame())) == (1, 2)


def test_an_edited_helper_gets_new_entries():
    names = {"__name__": "notebook"}
    exec("def helper(x): return x + 1\ndef load(x): return helper(x)", names)
    load = memoize(names["load"])
    assert load(1) == 2
    exec("def helper(x): return x + 2", names)
    assert load(1) == 3


def test_partials_and_callable_objects_count_by_what_they_hold():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, value):
            return self.factor * value

    functions = [
        functools.partial(pow, 2),
        functools.partial(pow, 3),
        Scale(4),
        Scale(5),
        {2: 6}.get,
        {2: 7}.get,
    ]
    wrapped = [onecopy.memoize(function) for function in functions]
    assert [function(2) for function in wrapped * 2] == [4, 9, 8, 10, 6, 7] * 2


def test_counters_and_lists_of_calls_do_not_spoil_the_key():
    calls, count = [], 0

    def load(index):
        nonlocal count
        count += 1
        calls.append(index)
        return index

    load = memoize(load)
    assert [load(index) for index in (1, 2, 1, 2)] == [1, 2, 1, 2] and stats(load).cached == 2
    assert (calls, count) == ([1, 2, 1], 3)  # The first hit is checked.


def test_a_file_that_is_opened_lazily_or_held_open_counts_by_its_path(tmp_path):
    class Scans:
        def __init__(self, path, is_lazy):
            self.path, self.file = path, None if is_lazy else h5py.File(path)

        @onecopy.memoize
        def load(self, index):
            if self.file is None:
                self.file = h5py.File(self.path)
            return self.file["scan"][index]

    for number in range(2):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["scan"] = np.full(4, number)
    scans = [Scans(tmp_path / f"{number}.h5", is_lazy) for is_lazy in (True, False) for number in range(2)]
    assert [each.load(index) for each in scans for index in (0, 1, 0)] == [0, 0, 0, 1, 1, 1] * 2
    assert stats(Scans.load).cached == 8


def test_an_open_npz_counts_by_its_path(tmp_path):
    for number in range(2):
        np.savez(tmp_path / f"{number}.npz", scans=np.full(4, number))
        with np.load(tmp_path / f"{number}.npz") as archive:
            load = onecopy.memoize(lambda index, archive=archive: archive["scans"][index])
            assert load(1) == load(1) == number and stats(load).cached


class TestFiles:
    def test_an_array_of_paths_names_its_files(self, reader):
        def load(paths):
            return [Path(path).read_text() for path in paths]

        paths, first = np.array(reader.paths[:2], str), onecopy.memoize(load)
        first(paths)
        Path(paths[1]).write_text("100")
        assert first(paths)[1] == "100"

    def test_a_new_job_sees_a_changed_file_and_reads_no_other(self, reader):
        first = onecopy.memoize(reader.load_row, version=1, allow_random=True)  # No check reads a file.
        assert [first(index)[0] for index in (1, 2)] == [1, 2]
        Path(reader.paths[1]).write_text("100")
        second = onecopy.memoize(reader.load_row, version=1, allow_random=True)
        assert [second(index)[0] for index in (1, 2)] == [100, 2]
        assert reader.reads() == {"1.txt": 2, "2.txt": 1} and stats(second).cached == 2

    @pytest.mark.parametrize("change", ["link", "directory"])
    def test_a_path_that_leads_elsewhere_is_another_file(self, change, tmp_path, monkeypatch):
        for version in ("v1", "v2"):
            (tmp_path / version).mkdir()
            (tmp_path / version / "a").write_text(version)
        monkeypatch.chdir(tmp_path)

        def point(version):
            os.chdir(tmp_path / version if change == "directory" else tmp_path)
            Path("current").unlink(missing_ok=True)
            os.symlink("." if change == "directory" else version, "current")

        def load(path, variant):
            return Path(path).read_text()

        point("v1")
        read = onecopy.memoize(load)
        assert read("current/a", 0) == "v1"
        point("v2")
        assert read("current/a", 0) == read("current/a", 1) == "v2"
        point("v1")
        assert read("current/a", 1) == "v1"

    @pytest.mark.parametrize("way", ["argument", "setting", "symlink", "hard link", "relative"])
    def test_a_file_that_is_rewritten_with_its_size_and_time_is_served_new(self, way, tmp_path, monkeypatch):
        (tmp_path / "links").mkdir()
        (file := tmp_path / "a").write_text("1")
        (tmp_path / "links/symlink").symlink_to(file)
        if way == "hard link":
            os.link(file, tmp_path / "links" / way)
        monkeypatch.chdir(tmp_path)
        path = tmp_path / "links" / way if "link" in way else Path("a") if way == "relative" else file
        read = onecopy.memoize(
            (lambda _: path.read_text()) if way == "setting" else lambda at: at.read_text()
        )
        argument = 0 if way == "setting" else path
        for text in "234":
            assert read(argument) == read(argument) == file.read_text()
            before = file.stat()
            file.write_text(text)
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert read(argument) == "4" and stats(read).cached == 1

    def test_a_hit_asks_the_storage_nothing(self, reader, monkeypatch):
        monkeypatch.setattr(file_changes, "_current", None)  # The folders of earlier tests may change too.
        load = onecopy.memoize(reader.load_row)
        assert [load(index)[0] for index in (1, 2, 1)] == [1, 2, 1]
        with monkeypatch.context() as patch:
            patch.delattr(os, "lstat")
            assert load(2)[0] == 2

    def test_a_read_that_failed_unseen_is_not_stored(self, tmp_path):
        def load(name):
            try:
                return (tmp_path / f"{name}.txt").read_text()
            except OSError:
                return "blank"

        read = onecopy.memoize(load)
        with pytest.warns(OnecopyWarning, match="a read had failed.*FileNotFoundError"):
            assert read("a") == "blank"
        (tmp_path / "a.txt").write_text("a")
        assert read("a") == "a" and stats(read).cached == 1

    def test_a_missing_file_is_not_remembered(self, tmp_path):
        read, load, path = memoize(cv2.imread), memoize(Image.open), str(tmp_path / "late.png")
        assert read(path) is None
        with pytest.raises(FileNotFoundError):
            load(path)
        photo(0).save(path)
        assert read(path).shape == (60, 80, 3) and load(path).size == (80, 60)


class TestDraws:
    @pytest.mark.parametrize(
        "function",
        [
            lambda _: random.random(),
            lambda _: torch.rand(()).item(),
            lambda _, rng=np.random.default_rng(0): rng.random(),  # noqa: B008
        ],
    )
    def test_a_call_that_draws_is_never_stored(self, function):
        draw = memoize(function)
        with pytest.warns(OnecopyWarning, match="draws from.*allow_random") as caught:
            assert len({draw(0) for _ in range(5)}) == 5
        assert len(caught) == 1 and stats(draw).cached == 0
        frozen = memoize(function, allow_random=True)
        assert frozen(0) == frozen(0)

    @pytest.mark.parametrize(
        "function", [lambda _: np.random.default_rng().random(), lambda _: os.urandom(8)]
    )
    def test_a_draw_that_no_generator_shows_is_found_by_the_checks(self, function):
        draw = onecopy.memoize(function)
        with pytest.warns(OnecopyWarning, match="differs from what was stored") as caught:
            assert len({draw(0) for _ in range(6)}) == 6
        assert len(caught) == 2 and stats(draw).cached == 0

    def test_a_profiler_hides_no_draw(self):
        draw = onecopy.memoize(lambda _: random.random())
        with pytest.warns(OnecopyWarning, match="draws from"), cProfile.Profile():
            assert len({draw(0) for _ in range(40)}) == 40
        assert stats(draw).cached == 0

    def test_calls_that_do_not_draw_are_stored_beside_it(self):
        load = memoize(lambda index: index or random.random())
        with pytest.warns(OnecopyWarning):
            assert load(0) != load(0)
        assert load(1) == 1 and stats(load).cached == 1


@pytest.mark.parametrize("store", ["pixels", "jpeg"])
@pytest.mark.parametrize("convert", [np.array, lambda image: image])
def test_size_and_store_act_on_the_one_image(convert, store):
    load = memoize(lambda index: (convert(photo(index)), index), size=30, store=store)
    expected = np.array(transforms.Resize(30)(photo(2)))
    for image, label in (load(2), load(2)):
        assert type(image) is type(convert(photo(0))) and label == 2
        assert np.abs(np.array(image, int) - expected).mean() <= (12 if store == "jpeg" else 0)


def test_interpolation_chooses_the_filter():
    load = onecopy.memoize(photo, size=(7, 9), interpolation="nearest")
    expected = photo(2).resize((9, 7), Image.NEAREST).tobytes()
    assert load(2).tobytes() == expected
    assert pickle.loads(pickle.dumps(load))(3).tobytes() == photo(3).resize((9, 7), Image.NEAREST).tobytes()
    with pytest.raises(OnecopyError, match="interpolation"):
        onecopy.memoize(photo, size=8, interpolation="sharp")


def test_an_image_keeps_its_frames(tmp_path):
    first, *others = (Image.new("L", (8, 8), shade) for shade in range(3))
    first.save(path := tmp_path / "stack.tif", save_all=True, append_images=others)
    read = memoize(Image.open)
    for _ in range(2):
        assert [frame.getpixel((0, 0)) for frame in ImageSequence.Iterator(read(path))] == [0, 1, 2]


class TestWarm:
    def test_it_reads_each_file_once_and_counts(self, reader):
        load = memoize(reader.load)
        load(reader.paths[5])
        assert load.warm(pd.Series(reader.paths), progress=False).cached == 12
        assert load.warm(iter(reader.paths[:3]), workers=0, progress=False).total == 3
        assert set(reader.reads().values()) == {1} and stats(load).cached == 12

    def test_none_counts_as_failed(self, folder):
        result = memoize(cv2.imread).warm([*map(str, folder.glob("*/*")), "missing.jpg"], progress=False)
        assert (result.total, result.cached, result.failed) == (13, 12, 1)

    def test_an_open_file_is_not_read_from_several_threads(self):
        class Records:
            def load(self, index):
                threads.add(threading.get_ident())
                self.file.seek(index)
                return self.file.read(1)

        records, threads = Records(), set()
        with open(__file__, "rb") as records.file:
            assert memoize(records.load).warm(range(50), progress=False).cached == 50
        assert threads == {threading.get_ident()}

    def test_a_dataset_without_a_cache_fills_its_memoized_calls(self, reader):
        reader.load = memoize(reader.load)
        onecopy.warm(reader, workers=2, progress=False)
        assert stats(reader.load).cached == 12


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_every_kind_of_wrapper_is_copied_with_its_cache(duplicate, reader, tmp_path):
    decorated, path = Decorated(tmp_path), reader.paths[2]
    reader.load = memoize(reader.load)
    for load in (duplicate(reader).load, duplicate(reader.load), reader.load):
        assert load(path)[0] == 2
    for load in (
        duplicate(decorated).load,
        duplicate(decorated.load),
        functools.partial(duplicate(Decorated.load), decorated),
    ):
        assert load(path)[0] == 2
    assert duplicate(read_text) is read_text
    own = onecopy.memoize(Reader(tmp_path, 5).load_row)
    assert duplicate(own)(2)[0] == 2 and stats(own).cached == stats(reader.load).cached == 1
    read = memoize(Path.read_text)
    assert duplicate(read)(Path(path)) == "2" and stats(read).cached == 1


def test_static_and_class_methods_and_a_cell_that_runs_twice():
    class Tools:
        factor = 3
        absolute = onecopy.memoize(abs)
        double = onecopy.memoize(staticmethod(lambda value: 2 * value))
        scale = onecopy.memoize(classmethod(lambda cls, value: cls.factor * value))

    assert (Tools().absolute(-1), Tools().double(2), Tools().scale(2)) == (1, 4, 6)
    Tools.factor = 4
    assert Tools.scale(2) == 8
    assert onecopy.memoize(Tools.absolute).__wrapped__ is abs


def test_a_class_counts_by_the_attributes_that_are_read_from_it():
    class Tools:
        factor = 3

        @classmethod
        @onecopy.memoize
        def scale(cls, value):
            return cls.factor * value

    class Larger(Tools):
        factor = 5

    scale = onecopy.memoize(lambda kind, value: kind.factor * value)
    assert (Tools.scale(2), Larger().scale(2), scale(Tools, 2), scale(Larger, 2)) == (6, 10, 6, 10)
    Tools.factor = 4
    assert (Tools.scale(2), Larger().scale(2), scale(Tools, 2), scale(Larger, 2)) == (8, 10, 8, 10)
    convert = onecopy.memoize(lambda *arguments: arguments[0](arguments[1]))
    assert [type(convert(kind, 2)) for kind in (float, np.int8, str, float)] == [float, np.int8, str, float]
    assert stats(convert).cached == 3


def test_cache_and_share_take_a_dataset_that_memoizes(tmp_path, reader, name):
    class Steady(Decorated):
        def __getitem__(self, index):
            return self.load(self.paths[index])

    assert onecopy.cache(Steady(tmp_path), name)[4][0] == 4
    reader.load = memoize(reader.load)
    reader.names = [str(number) for number in range(5000)]
    assert int(onecopy.share(reader)[3][0]) == 3 and stats(reader.load).cached == 1


class TestBadInput:
    @pytest.mark.parametrize(
        "value", [threading.Lock(), object(), np.random.default_rng(), iter([1]), [io.StringIO()]]
    )
    def test_an_argument_with_no_stable_form_is_named(self, value):
        with pytest.raises(OnecopyError, match="argument 'handle'.*Pass plain values"):
            memoize(lambda index, handle: index)(0, value)

    @pytest.mark.parametrize(
        "function", [lambda _: threading.Lock(), lambda count: (n for n in range(count))]
    )
    def test_a_result_that_cannot_be_pickled_is_returned(self, function):
        with pytest.warns(OnecopyWarning, match="cannot be pickled"):
            assert type(memoize(function)(2)) is type(function(2))

    def test_generator_and_coroutine_functions_and_other_things_are_refused(self):
        def numbers():
            yield 1

        async def fetch():
            pass

        for function in (numbers, fetch, functools.partial(numbers)):
            with pytest.raises(OnecopyError, match="generator or coroutine function.*plain function"):
                onecopy.memoize(function)
        with pytest.raises(OnecopyError, match="takes a function"):
            onecopy.memoize("train")
        with pytest.raises(OnecopyError, match="'maxsize'"):
            onecopy.memoize(maxsize=3)
        with pytest.raises(OnecopyError, match="Pass a list"):
            read_text.warm("data/train")

    def test_a_recursive_function(self):
        @onecopy.memoize
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        assert fibonacci(90) == 2880067194370816120 and stats(fibonacci).cached == 91

    def test_size_on_a_result_that_is_no_image(self):
        with pytest.raises(OnecopyError, match="size= and store= act on a PIL image"):
            memoize(lambda index: np.zeros(3), size=8)(0)

    def test_a_function_that_changes_what_it_reads(self):
        state = {"position": 0}

        def step(_):
            state["position"] = state["position"] + 1
            return state["position"]

        step = memoize(step)
        with pytest.warns(OnecopyWarning, match="changes state"):
            assert [step(0), step(0)] == [1, 2]

    def test_a_full_cache_goes_on_calling(self):
        load = memoize(lambda index: np.full(4000, index), max_bytes="200kB")
        with pytest.warns(OnecopyWarning, match="is full"):
            assert [load(index)[0] for index in [*range(20)] * 2] == [*range(20)] * 2
        assert 0 < stats(load).cached < 7


def test_the_order_of_keywords_counts_where_the_function_can_see_it():
    joined = onecopy.memoize(lambda **parts: "".join(parts.values()))
    assert [joined(a="x", b="y"), joined(a="x", b="y"), joined(b="y", a="x")] == ["xy", "xy", "yx"]
