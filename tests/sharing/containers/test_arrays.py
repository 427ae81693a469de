import copy
import io
import operator
import pickle
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from onecopy import share
from onecopy.errors import ReadOnlyError, UnsupportedError
from onecopy.identity.hashing import fingerprint
from onecopy.memory import codec
from onecopy.memory.stores.blob import is_shared

GRID = np.arange(20_000.0).reshape(200, 100)


class Samples:
    def __init__(self, table):
        self.table = table

    def __getitem__(self, index):
        return self.table[index]


def through_multiprocessing(value):
    handle = ForkingPickler.dumps(value)
    assert len(handle) < 4000
    return pickle.loads(handle)


@pytest.mark.parametrize(
    "array",
    [
        GRID,
        GRID.T[::-2],
        np.array(3),
        np.zeros((0, 3)),
        np.array(["a", "bé"]),
        np.array(["2020-01-02"], "M8[D]"),
        np.ones(3, np.dtype([("a", "u1"), ("b", ">f8", 2)], align=True)),
    ],
)
def test_an_array_stays_an_equal_array(array):
    shared = share(array)
    assert isinstance(shared, np.ndarray) and is_shared(shared)
    for equal in (shared, through_multiprocessing(shared), codec.decode(codec.join(codec.encode(shared)))):
        assert equal.dtype == array.dtype and np.array_equal(equal, array)
    assert fingerprint(shared) == fingerprint(array)


@pytest.mark.parametrize(
    "write",
    [
        lambda a: operator.setitem(a, 0, 1),
        lambda a: operator.iadd(a, 1),
        lambda a: a[:5].fill(1),
        lambda a: operator.setitem(a[7], 3, 1),
        lambda a: [row.fill(1) for row in a],
        lambda a: a.T.sort(),
        lambda a: a.reshape(-1).put(0, 1),
        lambda a: np.add(GRID, 1, out=a),
        lambda a: np.add.at(a, 0, 1),
        lambda a: np.copyto(a, 1),
        lambda a: a.setflags(write=True),
    ],
)
def test_a_write_to_an_array_is_refused(write):
    shared = share(GRID)
    with pytest.raises(ReadOnlyError, match="read-only"):
        write(shared)
    assert np.array_equal(shared, GRID)


@pytest.mark.parametrize(
    "compute",
    [
        lambda a: a + 1,
        lambda a: Samples(a)[3],
        lambda a: a[[1, 2]],
        lambda a: a.mean(0),
        lambda a: a.cumsum(0),
        lambda a: a.astype("f4"),
        lambda a: a.argsort(),
        lambda a: a @ a.T,
        np.sort,
        np.unique,
        np.zeros_like,
        copy.deepcopy,
        lambda a: pickle.loads(pickle.dumps(a, 5)),
    ],
)
def test_results_are_plain_arrays_of_the_callers_own(compute):
    shared = share(GRID)
    result = compute(shared)
    assert type(result) is np.ndarray and np.array_equal(result, compute(GRID))
    result[...] = 7
    assert np.array_equal(shared, GRID)


def test_views_cross_as_handles():
    assert np.array_equal(through_multiprocessing(share(GRID)[::-1, 3:].T), GRID[::-1, 3:].T)
    assert torch.equal(through_multiprocessing(share(torch.tensor(GRID)).T), torch.tensor(GRID).T)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
def test_a_tensor_stays_an_equal_tensor(dtype, shape):
    tensor = (torch.rand(shape) * 9).to(dtype).t()
    shared, file = share(tensor), io.BytesIO()
    torch.save(shared, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert is_shared(shared) and type(loaded) is torch.Tensor
    for equal in (shared, through_multiprocessing(shared), loaded, copy.deepcopy(shared)):
        assert equal.dtype == dtype and torch.equal(equal, tensor)
    assert fingerprint(shared) == fingerprint(tensor)


@pytest.fixture(params=[False, True], ids=["normal mode", "inference mode"])
def any_mode(request):
    with torch.inference_mode(request.param):
        yield


def test_a_sample_of_a_tensor_is_private(any_mode):
    shared = share(torch.tensor(GRID))
    for result in (
        *map(Samples(shared).__getitem__, (3, (3, 4), slice(2, 4), slice(0), ...)),
        shared[[1]],
        shared.sum(1),
        shared[0] * 2,
    ):
        assert type(result) is torch.Tensor
        assert result.untyped_storage().nbytes() == result.nbytes
        result.zero_()
    assert type(shared + 1) is type(shared.float()) is torch.Tensor
    assert shared.tolist() == GRID.tolist()
    assert torch.tensor(share([4, 5])).tolist() == [4, 5]


@pytest.mark.parametrize(
    "write",
    [
        lambda t: operator.setitem(t, 0, 1),
        lambda t: operator.imul(t, 2),
        lambda t: t.zero_(),
        lambda t: operator.setitem(t[7], 3, 1),
        lambda t: t[2:4].zero_(),
        lambda t: [row.zero_() for row in t],
        lambda t: torch.ops.aten.add_.Tensor(t, 1),
        lambda t: t.view(-1).add_(1),
        lambda t: t.data.fill_(1),
        lambda t: t.split(5)[0].zero_(),
        lambda t: t.numpy().fill(1),
        lambda t: torch.neg(t, out=t),
        lambda t: torch.nn.functional.hardtanh(t, inplace=True),
        torch.nn.init.uniform_,
    ],
)
def test_a_write_to_a_tensor_is_refused(write, any_mode):
    shared = share(torch.tensor(GRID))
    with pytest.raises(ReadOnlyError, match="read-only"):
        write(shared)
    assert np.array_equal(shared, GRID)


def test_a_row_of_a_tensor_can_be_given_gradients():
    row = share(torch.tensor(GRID))[3].unsqueeze_(0).requires_grad_()
    (row * 2).sum().backward()
    assert row.grad.tolist() == [[2] * 100]


def test_a_write_through_an_array_of_records_or_objects_is_not_lost():
    records, cells = share(np.zeros(9, [("label", int)])), share(np.full((9, 2), None))
    for row, key in ((records[7], "label"), (cells[7], 1), (cells[2:4], 0), (cells.ravel(), 0)):
        with pytest.raises(ValueError, match="read-only"):
            row[key] = 1
    sample = Samples(cells)[7]
    sample[1] = 1
    assert cells[7, 1] is None
    dicts = share(np.array([{"label": 0}, {"label": 0}]))
    dicts[1]["label"] = 1
    assert dicts.tolist() == [{"label": 0}, {"label": 1}] and isinstance(dicts, np.ndarray)
    assert pd.DataFrame({"row": dicts}).row[1] == {"label": 1}


def test_a_write_that_gets_past_the_checks_reaches_no_other_reader():
    first, second = share(torch.tensor(GRID)), share(torch.tensor(GRID))
    first.untyped_storage().fill_(0)
    assert np.array_equal(second, GRID)


def test_an_array_of_objects_is_indexed_as_before():
    array = np.array([(f"{i}.jpg", i) for i in range(2000)], object)
    shared = through_multiprocessing(share(array))
    assert (shared.shape, shared[7, 0], shared[-1][1]) == ((2000, 2), "7.jpg", 1999)
    for index in (slice(2, 5), (slice(None), 1), [3, 1], ([3, 1], [0, 1]), array[:, 1] == 4):
        assert shared[index].tolist() == array[index].tolist()
    assert shared.tolist() == pickle.loads(pickle.dumps(shared)).tolist() == array.tolist()


@pytest.mark.parametrize("dtype", [object, "string[pyarrow]"])
def test_a_frame_of_strings_is_shared(dtype):
    paths = pd.Series([f"{i}.jpg" for i in range(5000)], dtype=dtype)
    frame = pd.DataFrame({"path": paths, "label": np.arange(5000) % 7})
    shared = through_multiprocessing(share(frame))
    assert is_shared(shared) and frame["path"].dtype == dtype
    assert shared.iloc[9].tolist() == ["9.jpg", 2]
    assert shared[shared.label == 3].path.tolist() == frame[frame.label == 3].path.tolist()
    assert type(pickle.loads(pickle.dumps(shared))) is pd.DataFrame
    assert through_multiprocessing(share(paths)).tolist() == paths.tolist()


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", [pd.DataFrame, pd.Series])
def test_a_pickled_frame_is_a_whole_private_copy(kind, protocol):
    frame = kind(np.arange(9))
    frame.attrs["split"] = "train"
    loaded = pickle.loads(pickle.dumps(share(frame), protocol))
    assert type(loaded) is kind and loaded.equals(frame) and loaded.attrs == {"split": "train"}
    loaded.iloc[0] = 5
    assert loaded.to_numpy().sum() == 41


def test_a_frame_keeps_file_names_that_are_not_utf8():
    paths = pd.Series(["a.jpg", "caf\udce9.jpg"], dtype=object)
    assert through_multiprocessing(share(paths.to_frame("path"))).path.tolist() == paths.tolist()


def test_a_frame_that_cannot_be_pickled_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"in SimpleNamespace\.table: .*lambda"):
        share(SimpleNamespace(table=pd.DataFrame({"load": [lambda: 1] * 600})))
