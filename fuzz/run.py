"""Fuzz one of the parsers. Bad input may raise OnecopyError, and nothing else.

    pip install atheris
    python fuzz/run.py header|index|sizes|lists -max_total_time=60

Further arguments go to libFuzzer, which saves a failing input in the current folder.
"""

import io
import struct
import sys
import tempfile
import warnings
from contextlib import closing, suppress
from pathlib import Path

import atheris
import numpy as np
import pyarrow.parquet
from xxhash import xxh3_64_intdigest

with atheris.instrument_imports(include=["onecopy"]):
    import onecopy.storage.file_lists.writing  # noqa: F401 (read_file_list imports it too late to be instrumented)
    from onecopy import OnecopyError, read_file_list
    from onecopy.memory.segments import header
    from onecopy.memory.segments.placement import Placement
    from onecopy.memory.sizes import parse_size
    from onecopy.memory.stores.records import RecordStore
    from onecopy.memory.stores.views import Views

IDENTITY = header.Identity("samples", "fuzz", "0" * 32, 8, probes=("a", None))
PAYLOADS = [bytes([index]) * 30 * index for index in range(IDENTITY.slots)]


def overwrite(content: bytearray, start: int, length: int, data: bytes) -> None:
    """Read `data` as edits of three bytes each: a place in the range, and its new value."""
    for place, value in struct.iter_unpack("<HB", data[: len(data) // 3 * 3]):
        content[start + place % length] = value


def reopen_after(damage, folder: Path) -> None:
    """Whatever happens to a kept file, a read gives the right payload or none."""
    placement = Placement(keep=True, directory=str(folder))
    with closing(RecordStore.open(IDENTITY, placement)) as store:
        for index, payload in enumerate(PAYLOADS):
            store.put(index, [payload])
    (file,) = folder.glob("*/*")
    damage(content := bytearray(file.read_bytes()))
    file.write_bytes(content)
    with closing(RecordStore.open(IDENTITY, placement)) as store:
        for index, payload in enumerate(PAYLOADS):
            for found in store.view(index, Views()), store.read(index):
                assert found is None or found.tobytes() == payload


def fuzz_header(data: bytes, folder: Path) -> None:
    def damage(content: bytearray) -> None:
        (length,) = struct.unpack_from("<I", content, 12)
        if data[:1] < b"\x40":
            overwrite(content, 0, 256 + length, data[1:])
        else:  # With a checksum to match, so that the damage reaches the parser of the description.
            overwrite(content, 256, length, data[1:])
            struct.pack_into("<Q", content, 16, xxh3_64_intdigest(content[256 : 256 + length]))

    reopen_after(damage, folder)


def fuzz_index(data: bytes, folder: Path) -> None:
    def damage(content: bytearray) -> None:
        overwrite(content, header.HEADER_BYTES, 8 * IDENTITY.slots, data[1:25])
        overwrite(content, IDENTITY.body_offset, len(content) - IDENTITY.body_offset, data[25:])
        del content[len(content) - 8 * sum(data[:1]) :]

    reopen_after(damage, folder)


def fuzz_sizes(data: bytes, folder: Path) -> None:
    assert parse_size(data.decode(errors="surrogateescape")) >= 0


def saved(save, content) -> bytes:
    save(stream := io.BytesIO(), content)
    return stream.getvalue()


def save_parquet(stream, columns) -> None:
    pyarrow.parquet.write_table(pyarrow.table(columns), stream, compression="none", store_schema=False)


ROWS = [("a.jpg", 1), ("b.jpg", 2)]
LISTS = [
    (".txt", None),
    (".npy", saved(np.save, np.array(ROWS, "U5"))),
    (".npy", saved(np.save, np.array(ROWS, [("path", "S5"), ("label", "i2")]))),
    (".parquet", saved(save_parquet, dict(zip(("path", "label"), zip(*ROWS))))),
]
LABEL_COLUMNS = [None, 1, "label", slice(1, None)]


def fuzz_lists(data: bytes, folder: Path) -> None:
    """Text is the input itself. A binary format is a sound file, with the input as edits."""
    suffix, sound = LISTS[sum(data[:1]) % len(LISTS)]
    content = bytearray(sound or data[1:])
    if sound:
        overwrite(content, 0, len(content), data[1:])
    (file := folder / f"list{suffix}").write_bytes(content)
    label_column = LABEL_COLUMNS[sum(data[:1]) // len(LISTS) % len(LABEL_COLUMNS)]
    rows = read_file_list(file, label_column=label_column, directory=folder)
    assert all(isinstance(path, str) for path, _ in rows)


TARGETS = {"header": fuzz_header, "index": fuzz_index, "sizes": fuzz_sizes, "lists": fuzz_lists}


def main() -> None:
    if len(sys.argv) < 2 or (target := TARGETS.get(sys.argv.pop(1))) is None:
        sys.exit(__doc__)

    def attempt(data: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder, suppress(OnecopyError):
            target(data, Path(folder))

    warnings.simplefilter("ignore")
    atheris.Setup(sys.argv, attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
