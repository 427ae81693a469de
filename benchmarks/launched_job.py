"""The job that launchers.py starts: launched_job.py LAUNCHER FOLDER SIDE WORKERS' START METHOD."""

import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.distributed import init_process_group
from torch.multiprocessing import start_processes

import onecopy

RANKS = 2

if __name__ == "__main__" and sys.argv[1] == "file-store":  # Only the group can tell, so it comes first.
    store = f"file://{sys.argv[2]}/group"
    init_process_group("gloo", store, rank=int(os.environ["NUMBER"]), world_size=RANKS)


def read_array(path, side):
    return np.full((side, side, 3), int(Path(path).read_text()) % 251, np.uint8)


@onecopy.memoize
def memoized_array(path, side):
    return read_array(path, side)


class Arrays:
    def __init__(self, paths, side):
        self.paths, self.side = paths, side

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return read_array(self.paths[index], self.side)

    def read_image(self, path):
        return Image.fromarray(read_array(path, self.side))


@onecopy.once
def read_all(source):
    samples = (source[index] for index in range(len(source)))  # malloc might keep the room of a list
    return np.fromiter(samples, (np.uint8, source[0].shape), len(source))


class FourWays:
    """Each sample says whether all four caches gave the right pixels."""

    def __init__(self, folder, side):
        self.source = Arrays(sorted(map(str, Path(folder).glob("files/*/*"))), int(side))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", onecopy.OnecopyWarning)
            self.cached = onecopy.cache(self.source, "arrays")
            self.whole = read_all(self.source)
            self.images = onecopy.ImageFolder(Path(folder, "files"), loader=self.source.read_image)
        self.warnings = [str(each.message) for each in caught if each.category is onecopy.OnecopyWarning]

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        memoized = memoized_array(self.source.paths[index], self.source.side)
        arrays = self.cached[index], memoized, self.whole[index], np.asarray(self.images[index][0])
        return all((array == index % 251).all() for array in arrays)


def train(dataset, folder, workers):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": workers}
    loader = torch.utils.data.DataLoader(dataset, 8, shuffle=True, **options)
    is_right = all(batch.all() for _ in range(2) for batch in loader)
    draft = Path(folder, f"draft-{os.getpid()}")
    draft.write_text(json.dumps({"pid": os.getpid(), "is_right": is_right, "warnings": dataset.warnings}))
    draft.rename(Path(folder, f"report-{os.getpid()}"))
    while os.path.isdir(folder) and not Path(folder, "done").exists():
        time.sleep(0.1)


def rank_main(_, folder, side, workers):
    train(FourWays(folder, side), folder, workers)


def under_lightning(dataset, folder, workers):
    import lightning

    class Model(lightning.LightningModule):
        def test_step(self, batch):
            train(dataset, folder, workers)

    trainer = lightning.Trainer(accelerator="cpu", devices=RANKS, strategy="ddp", logger=False)
    trainer.test(Model(), torch.utils.data.DataLoader(range(RANKS)))


def under_ray(folder, side, workers):
    # Loopback alone. Without this file Ray asks the clouds' metadata servers, even with statistics off.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=folder, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # On a busy machine they would hardly run.
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short_path:  # for its sockets
        local = {"address": "local", "_node_ip_address": "127.0.0.1", "_temp_dir": short_path}
        ray.init(num_cpus=RANKS + 1, include_dashboard=False, object_store_memory=80 << 20, **local)
        options = {"scaling_config": ScalingConfig(num_workers=RANKS), "run_config": RunConfig("job", folder)}
        TorchTrainer(lambda: rank_main(None, folder, side, workers), **options).fit()
        ray.shutdown()


def main(launcher, folder, side, workers):
    if launcher in ("spawn", "fork"):
        start_processes(rank_main, (folder, side, workers), RANKS, start_method=launcher)
    elif launcher == "ray":
        under_ray(folder, side, workers)
    elif launcher == "lightning":
        under_lightning(FourWays(folder, side), folder, workers)
    elif launcher == "fabric":
        from lightning import Fabric

        dataset = FourWays(folder, side)
        Fabric(accelerator="cpu", devices=RANKS, strategy="ddp").launch()
        train(dataset, folder, workers)
    else:
        rank_main(None, folder, side, workers)


if __name__ == "__main__":
    main(*sys.argv[1:])
