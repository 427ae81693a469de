"""`warm` from archives on cold, slow storage, and from a bucket.

    python benchmarks/storage.py PHOTOS --disk 'COMMAND {} --' --network 'COMMAND {} --'

The commands are those of fill.py. Without either, only the bucket is measured. It is moto's S3 server on
loopback, in a process of its own, with 20 ms added to each request.
"""

import argparse
import io
import json
import multiprocessing
import os
import random
import sys
import tarfile
import tempfile
import time
import zipfile
from collections import deque
from pathlib import Path

from common import check, copy_photos, finish, in_own_process
from fill import IMAGES, cold, recipe, sequential, timed, wrappers_in

sys.path.append(str(Path(__file__).parents[1] / "tests"))

OBJECTS, STOCK_OBJECTS, DELAY_SECONDS = 1000, 192, 0.02


def warm(root, name):
    from onecopy import ImageFolder, warm

    started = time.perf_counter()
    dataset = ImageFolder(f"{root}/{name}")
    listed = time.perf_counter()
    assert warm(dataset, progress=False).cached == len(dataset)
    return {"listing": listed - started, "seconds": time.perf_counter() - started}


def archives(photos, scratch, wrappers):
    images, packed = Path(copy_photos(photos, scratch / "images", IMAGES, 30)), scratch / "packed"
    files = sorted(images.rglob("*.jpg"))
    random.Random(0).shuffle(files)
    packed.mkdir()
    with tarfile.open(packed / "x.tar", "w") as tar, zipfile.ZipFile(packed / "x.zip", "w") as zipped:
        for path in files:
            tar.add(path, str(path.relative_to(images)))
            zipped.write(path, path.relative_to(images))
    (packed / "all.bin").write_bytes(b"".join(path.read_bytes() for path in files))
    os.sync()
    for kind, wrapper in wrappers.items():
        limit = cold(wrapper, packed, "sequential", script=__file__)["seconds"]
        for name in ("x.tar", "x.zip"):
            result = cold(wrapper, packed, "warm", name, script=__file__)
            share = limit / result["seconds"]
            figure = (
                f"{share:.0%} of the bandwidth ({result['listing']:.2f} of {result['seconds']:.2f} s lists)"
            )
            check(f"{kind}: warm of a {name[2:]}", figure, share >= 0.8, "80%")


class OverFsspec:
    """What people write for a bucket."""

    def __init__(self, paths):
        self.paths, self.transform = paths, recipe()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import fsspec
        from PIL import Image

        with fsspec.open(f"s3://{self.paths[index]}") as file:
            return self.transform(Image.open(io.BytesIO(file.read())).convert("RGB"))


def stock_rate(paths):
    from torch.utils.data import DataLoader

    loader = DataLoader(OverFsspec(paths), 16, True, num_workers=2, multiprocessing_context="fork")
    return len(paths) / timed(lambda: deque(loader, 0))


def bare_rate(paths, sizes):
    """Only fetch the bytes, with no listing, and as many requests in flight as `warm` has."""
    import s3fs

    from onecopy.storage.client import REQUESTS_IN_FLIGHT

    system = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 2 * REQUESTS_IN_FLIGHT})
    system.info(paths[0])
    seconds = timed(
        lambda: system.cat_ranges(paths, 0, sizes, batch_size=REQUESTS_IN_FLIGHT, on_error="raise")
    )
    return len(paths) / seconds


def serve(images, connection):
    from support.servers import s3_environment, s3_server, upload

    with s3_server() as server, s3_environment(server.url):
        upload(server.url, "photos", images)
        server.delay = DELAY_SECONDS
        connection.send(server.url)
        while connection.recv():
            connection.send(time.process_time())


def timed_warm():
    import s3fs  # noqa: F401 (importing it is no part of the fill)

    import onecopy

    _, started = (onecopy.ImageFolder, onecopy.warm), time.process_time()
    return {**warm("s3:/", "photos"), "cpu": time.process_time() - started}


def bucket(photos, scratch):
    from support.servers import s3_environment

    images = Path(copy_photos(photos, scratch / "objects", OBJECTS, 10))
    sizes = {f"photos/{path.relative_to(images)}": path.stat().st_size for path in images.rglob("*.jpg")}
    paths = list(sizes)
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(images, theirs), daemon=True).start()

    def server_seconds():
        ours.send(True)
        return ours.recv()

    with s3_environment(ours.recv()):
        stock = in_own_process(stock_rate, paths[:STOCK_OBJECTS])
        bare = in_own_process(bare_rate, paths, list(sizes.values()))
        before, result = server_seconds(), in_own_process(timed_warm)
    rate, server = OBJECTS / result["seconds"], server_seconds() - before
    ours.send(False)
    ours_ms, server_ms = (seconds / OBJECTS * 1e3 for seconds in (result["cpu"], server))
    print(f"       CPU for each object: {ours_ms:.1f} ms, and {server_ms:.1f} in the server")
    print(f"       s3fs alone: {bare:.0f} objects/s, {bare / stock:.1f} times stock")
    figure = f"{rate:.0f} images/s, {rate / stock:.1f} times stock's {stock:.0f}"
    check("bucket: warm with its listing", figure, rate >= 10 * stock, 10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--disk")
    parser.add_argument("--network")
    parser.add_argument("--no-bucket", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if wrappers := wrappers_in(args):
            archives(args.photos, Path(scratch), wrappers)
        if not args.no_bucket:
            bucket(args.photos, Path(scratch))
    finish()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job = {"sequential": sequential, "warm": warm}[sys.argv[2]]
        print(json.dumps(job(Path(os.environ["SLOWFS"]), *sys.argv[3:])))
    else:
        main()
