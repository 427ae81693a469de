"""Shards that the `webdataset` package writes, and others that hold exactly the members given."""

import io
import tarfile
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image


def picture(number, height=40, width=56):
    return Image.fromarray(np.random.default_rng(number).integers(256, size=(height, width, 3), dtype="u1"))


def encoded(number, kind="PNG", **sides):
    picture(number, **sides).save(file := io.BytesIO(), kind)
    return file.getvalue()


def write_shards(folder, shards=3, each=8, suffix=".tar", more=lambda number: {}, **sides):
    """Write samples of a JPEG and their own number, and return the pattern of the shards."""
    Path(folder).mkdir(exist_ok=True)
    for shard in range(shards):
        with webdataset.TarWriter(f"{folder}/s-{shard:02}{suffix}") as writer:
            for n in range(shard * each, (shard + 1) * each):
                writer.write(
                    {"__key__": f"k/{n:04}", "jpg": encoded(n, "JPEG", **sides), "cls": n, **more(n)}
                )
    return f"{folder}/s-{{00..{shards - 1:02}}}{suffix}"


def pack(path, members):
    """Write (name, bytes) pairs. Text in place of the bytes is a link's target."""
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w") as archive:
        for name, data in members:
            entry = tarfile.TarInfo(name)
            if isinstance(data, str):
                entry.type, entry.linkname, data = tarfile.LNKTYPE, data, b""
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return str(path)


def read_by_webdataset(pattern, decode=True):
    stream = webdataset.WebDataset(pattern, shardshuffle=False, empty_check=False)
    samples = stream.decode("pil") if decode else stream
    return [{k: v for k, v in each.items() if k not in ("__url__", "__local_path__")} for each in samples]


def plain(value):
    """Return a sample in a form that `==` compares by its values."""
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value
