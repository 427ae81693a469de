"""Large values of each kind whose pickle, or whose plain form, is a copy of it."""

import array
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse


def numbers(nbytes, dtype="i8"):
    return np.arange(nbytes // np.dtype(dtype).itemsize, dtype=dtype)


def floats(nbytes):
    return torch.from_numpy(numbers(nbytes, "f4"))


def texts(nbytes, width=200):
    """Return Arrow's strings, made without Python's."""
    count = nbytes // width
    letters = np.resize(np.frombuffer(b"abcdefghijklmnopqrstuvw", np.uint8), count * width)
    offsets = np.arange(count + 1) * width
    return pa.LargeStringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(letters))


def text_column(nbytes, width=200):
    return pd.arrays.ArrowStringArray(texts(nbytes, width))


def read_only(values):
    values.flags.writeable = False
    return values


def hugging_face(nbytes):
    import datasets

    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(numbers(nbytes // 800 * 800), 100)})
    return datasets.Dataset(table, fingerprint="rows")


def polars_frame(nbytes):
    import polars

    return polars.DataFrame({"x": numbers(nbytes)})


def gapped(nbytes):
    values = numbers(nbytes, "f8")
    return pd.DataFrame({"x": pd.arrays.FloatingArray(values, values == 5)})


# Each takes the bytes that a copy would have.
LARGE = {
    "unfolded tensor": lambda nbytes: floats(nbytes // 512).unfold(0, 512, 1),
    "permuted tensor": lambda nbytes: floats(nbytes).view(-1, 2).T,
    "sliced bfloat16": lambda nbytes: floats(nbytes).view(torch.bfloat16).view(-1, 50)[:, :-1],
    "conjugate tensor": lambda nbytes: floats(nbytes).view(torch.complex64).conj(),
    "parameter": lambda nbytes: torch.nn.Parameter(floats(nbytes).view(-1, 100).T),
    "sparse tensor": lambda nbytes: torch.sparse_coo_tensor(
        torch.arange(10)[None], floats(nbytes).view(10, -1), check_invariants=True
    ),
    "array with large rows": lambda nbytes: numbers(nbytes).reshape(-1, 2).T[None],
    "sliding windows": lambda nbytes: sliding_window_view(numbers(nbytes // 100), 100),
    "masked array": lambda nbytes: np.ma.masked_array(numbers(nbytes).reshape(2, -1)),
    "record array": lambda nbytes: numbers(nbytes).view("i4,i4").view(np.recarray),
    "array of text": lambda nbytes: np.full(nbytes // 8000, "a\n" * 1000),
    "SciPy's sparse": lambda nbytes: sparse.dia_array((numbers(nbytes)[None], [0]), shape=(nbytes // 8,) * 2),
    "bytes": lambda nbytes: b"ab" * (nbytes // 2),
    "list of bytes": lambda nbytes: [b"a" * (nbytes // 900)] * 1100,
    "bytearray": lambda nbytes: bytearray(b"ab") * (nbytes // 2),
    "Python's array": lambda nbytes: array.array("q", [7]) * (nbytes // 8),
    "frame of numbers": lambda nbytes: pd.DataFrame(numbers(nbytes).reshape(-1, 2), copy=False),
    "frame with a gap": gapped,
    "frame of text": lambda nbytes: pd.DataFrame({"x": text_column(nbytes)}),
    "frame of long text": lambda nbytes: pd.DataFrame({"x": text_column(nbytes, 200_000)}),
    "frame with text as its index": lambda nbytes: pd.Series(0, pd.Index(text_column(nbytes))),
    "frame with two levels": lambda nbytes: pd.Series(
        np.int8(0), pd.MultiIndex.from_product([range(1000), range(nbytes // 100_000)])
    ),
    "sparse frame": lambda nbytes: pd.Series(
        pd.arrays.SparseArray.from_spmatrix(sparse.eye(nbytes // 8, 1, format="csc"))
    ),
    "column of text": text_column,
    "Arrow table": lambda nbytes: pa.table({"x": numbers(nbytes)}),
    "read-only Arrow table": lambda nbytes: pa.table({"x": read_only(numbers(nbytes))}),
    "Arrow chunks": lambda nbytes: pa.chunked_array(
        batch[0] for batch in pa.table({"x": numbers(nbytes)}).to_batches(10_000)
    ),
    "Hugging Face": hugging_face,
    "polars": polars_frame,
}


def columns(rows):
    """Return a frame's column or index of each type. A gap comes late, so that most pieces have none."""
    count, words = np.arange(rows), [f"é{row}" * (row % 5) for row in range(rows)]
    times = pd.to_datetime(count, unit="s")
    whole = {
        "objects": pd.Series([(row, "a") if row % 3 else [row] for row in range(rows)]),
        "Python's text": pd.Series(words, dtype="string[python]"),
        "Arrow's text": pd.Series(words, dtype="string[pyarrow]"),
        "categories": pd.Series(words, dtype="category"),
        **{kind: pd.Series(count % 2).astype(kind) for kind in ("Int8", "Float32", "boolean")},
        **{kind: pd.Series(count % 2).astype(f"{kind}[pyarrow]") for kind in ("int16", "float", "bool")},
        "times": pd.Series(times),
        "times in a zone": pd.Series(times.tz_localize("UTC")),
        "Arrow's times": pd.Series(times).astype("timestamp[s][pyarrow]"),
        "periods": pd.Series(times.to_period("s")),
        "intervals": pd.Series(pd.interval_range(0.0, float(rows))),
        "Arrow's lists": pd.Series(pd.arrays.ArrowExtensionArray(pa.array(count[:, None].tolist()))),
        "decimals": pd.Series(pd.arrays.ArrowExtensionArray(pa.array([decimal.Decimal("1.5")] * rows))),
        "sparse floats": pd.Series(pd.arrays.SparseArray(count.astype("f4"))),
    }
    return (
        whole
        | {f"{name} with a gap": each.mask(count == rows - 2) for name, each in whole.items()}
        | {
            "sparse integers": pd.Series(pd.arrays.SparseArray((count < rows - 1).astype("i1"))),
            "text as an index": pd.Series(0, words),
            "range as an index": pd.Series(0, range(2 * rows, 0, -2)),
            "two levels": pd.Series(0, pd.MultiIndex.from_arrays([words, np.where(count, count, np.nan)])),
        }
    )
