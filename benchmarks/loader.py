"""Loader beside stock DataLoader and, where they are installed, FFCV, TurboLoader, DALI and SPDL.

    python benchmarks/loader.py PHOTOS [CASE ...] [--rounds 3] [--plot FILE]

Each contender has a process of its own. They take turns, and each figure is the median of its rounds.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from itertools import product

import peers
from common import check, copy_photos, finish, in_own_process, own_process, read_all

IMAGES, BATCH = 3200, 64
LEAST_SECONDS = 1.5

# A case: the recipe, onecopy's options, the target over stock, and each peer with the target over it.
PIXELS = {"size": 256}
CASES = {
    "pixels": ("bytes", PIXELS, 40, {("ffcv", "raw"): 3}),
    "pixels-float": ("floats", PIXELS, 40, {("turboloader", "raw"): 2}),
    "jpeg": ("bytes", {"size": 256, "store": "jpeg"}, 10, {("ffcv", "jpg"): 1}),
    "file": ("bytes", {}, 3.5, {("dali", "files"): 1, ("spdl", "files"): 1}),
    "file-float": ("floats", {}, 3.5, {("turboloader", "tar"): 1}),
    "all-unknown": ("all-unknown", {}, 1, {}),
}

_epoch = None


def recipe(name):
    from torchvision import transforms as t

    crop = [t.RandomResizedCrop(224), t.RandomHorizontalFlip()]
    floats = [t.ToTensor(), t.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    plain = t.Compose([*crop, t.PILToTensor()])
    return t.Compose(
        {
            "bytes": [plain],
            "floats": [*crop, *floats],
            "all-unknown": [lambda image: plain(image)],
        }[name]
    )


def stock(folder, name):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    loader = DataLoader(
        ImageFolder(folder, recipe(name)), BATCH, True, num_workers=2, persistent_workers=True
    )
    return lambda: sum(len(images) for images, _ in loader)


def ours(folder, name, options, threads=2):
    import onecopy

    dataset = onecopy.ImageFolder(folder, recipe(name), **options)
    loader = onecopy.Loader(dataset, BATCH, True, num_workers=threads, persistent_workers=threads > 0)
    return lambda: sum(len(images) for images, _ in loader)


def first_epoch(folder, is_ours):
    """Return the seconds of building the dataset and one epoch, in which an empty cache fills."""
    import torchvision  # noqa: F401

    import onecopy.loader.loader  # noqa: F401

    multiprocessing.set_start_method("fork", force=True)
    started = time.perf_counter()
    (ours(folder, "floats", PIXELS) if is_ours else stock(folder, "floats"))()
    return time.perf_counter() - started


class Small:
    """Small images in one array, as torchvision's CIFAR10 holds them."""

    def __init__(self, side, recolor):
        import numpy as np
        from torchvision import transforms as t

        self.data = np.random.default_rng(0).integers(0, 256, (IMAGES * 128 // side, side, side, 3), np.uint8)
        self.targets = [index % 10 for index in range(len(self.data))]
        steps = [
            t.RandomCrop(side, padding=4),
            t.RandomHorizontalFlip(),
            *[t.ColorJitter(0.4, 0.4)] * recolor,
        ]
        self.transform = t.Compose([*steps, t.ToTensor(), t.Normalize([0.5] * 3, [0.25] * 3)])

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        from PIL import Image

        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


def small(side, threads, recolor=False):
    """`threads` is None for the stock loader."""
    from torch.utils.data import DataLoader

    import onecopy

    dataset = Small(side, recolor)
    if threads is None:
        loader = DataLoader(dataset, BATCH, True, num_workers=2, persistent_workers=True)
    else:
        dataset = onecopy.cache(dataset, "benchmark-small")
        onecopy.warm(dataset, workers=0, progress=False)
        loader = onecopy.Loader(dataset, BATCH, True, num_workers=threads)
    return lambda: sum(len(images) for images, _ in loader)


class Arrays:
    def __len__(self):
        return IMAGES

    def __getitem__(self, index):
        import numpy as np

        return np.full((700, 250), index, np.float16), index, index % 10


def gathered():
    import onecopy

    loader = onecopy.Loader(onecopy.cache(Arrays(), "benchmark-arrays"), BATCH, True, num_workers=2)
    return lambda: sum(len(arrays) for arrays, _, _ in loader)


def memcpy():
    """One thread copies the same rows, in random order, from private memory into one reused batch."""
    import numpy as np

    rows, batch = np.ones((IMAGES, 350_000), np.uint8), np.ones((BATCH, 350_000), np.uint8)

    def epoch():
        for position, row in enumerate(np.random.permutation(IMAGES).tolist()):
            batch[position % BATCH] = rows[row]
        return IMAGES

    return epoch


def prepare(make, *arguments):
    global _epoch
    multiprocessing.set_start_method("fork", force=True)  # Linux's default, which a spawned process loses.
    _epoch = make(*arguments)
    _epoch()


def measure():
    count, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < LEAST_SECONDS:
        count += _epoch()
    return count / seconds


def release():
    global _epoch
    _epoch = None


def race(contenders, rounds, folder):
    with ExitStack() as stack:
        pools = {name: stack.enter_context(own_process()) for name in contenders}
        preparing = {pool: pool.submit(prepare, *contenders[name]) for name, pool in pools.items()}
        for pool, prepared in preparing.items():
            prepared.result(timeout=900)
            stack.callback(pool.submit, release)
        read_all(folder)
        rates = [{name: pool.submit(measure).result() for name, pool in pools.items()} for _ in range(rounds)]
    return {name: statistics.median(rate[name] for rate in rates) for name in contenders}


def run_case(case, folder, scratch, rounds):
    name, options, target, rivals = CASES[case]
    contenders = {"stock": (stock, folder, name), "onecopy": (ours, folder, name, options)}
    contenders |= {
        peer: (getattr(peers, peer), folder, scratch, mode) for peer, mode in rivals if peers.installed(peer)
    }
    rates = race(contenders, rounds, folder)
    print(f"       {case}: " + ", ".join(f"{who} {rate:,.0f}" for who, rate in rates.items()) + " images/s")
    for who, least in {"stock": target, **{peer: times for (peer, _), times in rivals.items()}}.items():
        if who in rates:
            ratio = rates["onecopy"] / rates[who]
            check(f"{case} over {who}", f"{ratio:.2f} times", ratio >= least, least)
    return rates


def gil_share(folder):
    """Time an epoch whose pixel kernels have almost nothing to do: what is left holds the GIL."""
    from torchvision import transforms as t

    import onecopy

    tiny = t.Compose([t.RandomResizedCrop(16), t.RandomHorizontalFlip(), t.PILToTensor()])
    loader = onecopy.Loader(onecopy.ImageFolder(folder, tiny, size=8), BATCH, True, num_workers=1)
    return lambda: sum(len(images) for images, _ in loader)


def run_first_epoch(folder, rounds):
    seconds = {True: [], False: []}
    for _ in range(rounds):
        for is_ours, times in seconds.items():
            read_all(folder)
            times.append(in_own_process(first_epoch, folder, is_ours))
    rate, stock_rate = (IMAGES / statistics.median(times) for times in seconds.values())
    print(f"       first epoch: stock {stock_rate:,.0f}, onecopy {rate:,.0f} images/s")
    check("first epoch over stock", f"{rate / stock_rate:.2f} times", rate / stock_rate >= 1.5, 1.5)


def run_small(folder, rounds):
    rates = race({"stock": (small, 32, None), "onecopy": (small, 32, 2)}, rounds, folder)
    print(f"       32 pixels: stock {rates['stock']:,.0f}, onecopy {rates['onecopy']:,.0f} images/s")
    ratio = rates["onecopy"] / rates["stock"]
    check("32 pixels over stock", f"{ratio:.1f} times", ratio >= 15, 15)


def run_threads(folder, rounds):
    for side, recolor in product((32, 128), (False, True)):
        rates = race({threads: (small, side, threads, recolor) for threads in (0, 2, 24)}, rounds, folder)
        for threads in (2, 24):
            what = f"{threads} threads over none, at {side} pixels" + " with ColorJitter" * recolor
            check(what, f"{rates[threads] / rates[0]:.2f} times", rates[threads] >= rates[0], 1)


def run_gil(folder, rounds):
    contenders = {threads: (ours, folder, "bytes", PIXELS, threads) for threads in (1, 2)}
    rates = race({**contenders, "python": (gil_share, folder)}, rounds, folder)
    check("two threads over one", f"{rates[2] / rates[1]:.2f} times", rates[2] / rates[1] >= 1.8, 1.8)
    held, whole = 1e6 / rates["python"], 1e6 / rates[1]
    check("an image holds the GIL", f"at most {held:.1f} of {whole:.0f} µs", held <= 3, 3)


def run_arrays(folder, rounds):
    rates = race({"onecopy": (gathered,), "memcpy": (memcpy,)}, rounds, folder)
    ratio = rates["onecopy"] / rates["memcpy"]
    check(
        "350 kB arrays over memcpy",
        f"{ratio:.2f} times, {rates['onecopy'] * 350e-6:.1f} GB/s",
        ratio >= 0.6,
        0.6,
    )


def plot(results, path):
    import matplotlib.pyplot as plt

    titles = {"ffcv": "FFCV", "turboloader": "TurboLoader", "dali": "DALI (CPU)", "spdl": "SPDL"}
    cases = {
        "pixels": 'store="pixels", uint8',
        "pixels-float": 'store="pixels", float32',
        "jpeg": 'store="jpeg", uint8',
        "file": 'store="file", uint8',
        "file-float": 'store="file", float32',
    }
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    place, ticks = 0, {}
    for case in filter(results.get, cases):
        names = [name for name in results[case] if name != "stock"]
        ticks[place + (len(names) - 1) / 2] = cases[case]
        for who in names:
            times = results[case][who] / results[case]["stock"]
            axes.barh(place, times, 0.95, color="#b0b7c0" if who in titles else "#1f6fb2")
            axes.text(times + 0.2, place, f"{times:.1f}  {titles.get(who, who)}", va="center", fontsize=9)
            place += 1
        place += 0.6
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_xlabel("Images/s, as a multiple of stock ImageFolder + DataLoader")
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


OTHERS = {
    "first": run_first_epoch,
    "small": run_small,
    "threads": run_threads,
    "gil": run_gil,
    "arrays": run_arrays,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("cases", nargs="*", default=[*CASES, *OTHERS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Some peers use every core that they see.
    with tempfile.TemporaryDirectory() as scratch:
        images, results = copy_photos(args.photos, f"{scratch}/images", IMAGES), {}
        os.sync()
        for case in args.cases:
            if case in CASES:
                results[case] = run_case(case, images, scratch, args.rounds)
            else:
                OTHERS[case](images, args.rounds)
    if args.plot:
        plot(results, args.plot)
    finish()
