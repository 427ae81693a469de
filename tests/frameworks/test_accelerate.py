"""`accelerator.prepare(Loader(...))`, with the real libraries and real ranks."""

import importlib
import pickle
import shutil
from itertools import islice

import pytest
import support
import torch
from support.ranks import error_of, succeed
from support.recipes import HUGGING_FACE, RECIPES
from torch.utils import data
from torchvision.transforms import v2

import onecopy

SAMPLES = 21
DIFFUSERS, TRAINER = (RECIPES[name] for name in HUGGING_FACE)
AS_TORCHRUN = {"init": False, "TORCHELASTIC_RUN_ID": "test", "ACCELERATE_USE_CPU": "true"}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """A class for each image, so that a label names its sample."""
    importlib.import_module("accelerate")  # Once, not in every forked rank.
    support.make_folder(tmp_path / "data" / "train", classes=SAMPLES, each=1)
    monkeypatch.chdir(tmp_path)


def on_ranks(count, function, **config):
    """Run `function(accelerator, dataset)` in new processes, whose generators are seeded differently."""

    def rank_main(rank):
        from accelerate import Accelerator, DataLoaderConfiguration

        torch.manual_seed(0 if config.get("use_seedable_sampler") else rank)
        train = onecopy.ImageFolder("data/train", v2.Compose([v2.RandomResizedCrop(8), v2.ToImage()]))
        return function(Accelerator(dataloader_config=DataLoaderConfiguration(**config)), train)

    if count == 1:
        return succeed(1, alone(rank_main), init=False)
    return succeed(count, rank_main, **AS_TORCHRUN)


def alone(rank_main):
    def without_launcher(rank):
        with pytest.MonkeyPatch.context() as patch:
            for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
                patch.delenv(name)
            return rank_main(rank)

    return without_launcher


def labels_of(batches):
    return [labels.tolist() for _, labels in batches]


def contents_of(batches):
    return [(images.tolist(), labels.tolist()) for images, labels in batches]


ORDERS = {
    "in order": lambda train: {"batch_size": 4},
    "shuffle": lambda train: {"batch_size": 4, "shuffle": True},
    "a list": lambda train: {"batch_size": 4, "sampler": list(range(SAMPLES))[::-1]},
    "RandomSampler": lambda train: {"batch_size": 4, "sampler": data.RandomSampler(train)},
    "batch_sampler": lambda train: {"batch_sampler": data.BatchSampler(data.RandomSampler(train), 4, False)},
    "ours": lambda train: {"batch_size": 4, "sampler": onecopy.DistributedSampler(train)},
    "ours, for one": lambda train: {"batch_size": 4, "sampler": onecopy.DistributedSampler(train, 1, 0)},
    "machine": lambda train: {"batch_size": 4, "sampler": onecopy.MachineSampler(train)},
    "torch's": lambda train: {"batch_size": 4, "sampler": torchs(train)},
    "torch's, grouped": lambda train: {"batch_sampler": data.BatchSampler(torchs(train), 4, False)},
}


def torchs(train):
    return data.DistributedSampler(train, *(() if torch.distributed.is_initialized() else (1, 0)))


@pytest.mark.parametrize(("ranks", "seedable"), [(1, False), (2, False), (2, True), (4, False)])
def test_every_order_is_sharded_once_and_gathered_without_padding(ranks, seedable):
    def run(accelerator, train):
        for name, order in ORDERS.items():
            loader = accelerator.prepare(onecopy.Loader(train, **order(train)))
            assert accelerator.prepare(loader) is loader and "Every step is fused" in loader.explain()
            assert len(loader) == -(-SAMPLES // (4 * ranks)) and loader.total_batch_size == 4 * ranks
            epochs = []
            for _ in range(2):
                gathered = [accelerator.gather_for_metrics(labels).tolist() for _, labels in loader]
                epochs.append([label for step in gathered for label in step])
                assert len(gathered) == len(loader) and sorted(epochs[-1]) == list(range(SAMPLES)), name
            assert (epochs[0] == epochs[1]) == (name in ("in order", "a list")), name
            assert name != "in order" or epochs[0] == train.targets
            assert not accelerator.gradient_state.in_dataloader

    on_ranks(ranks, run, use_seedable_sampler=seedable)


@pytest.mark.parametrize("config", [{}, {"split_batches": True}, {"even_batches": False}], ids=str)
def test_shares_and_accumulation_are_those_of_a_stock_loader(config):
    def run(accelerator, train):
        accelerator.gradient_accumulation_steps = 4

        def steps(loader):
            seen = [len(loader), loader.total_batch_size, loader.total_dataset_length]
            for _, labels in loader:
                with accelerator.accumulate():
                    seen.append((labels.tolist(), accelerator.sync_gradients, loader.remainder))
            return seen

        for length, drop_last in [(SAMPLES, False), (SAMPLES, True), (18, False), (16, False), (3, False)]:
            part = data.Subset(train, range(length))
            ours, stock = (kind(part, 4, drop_last=drop_last) for kind in (onecopy.Loader, data.DataLoader))
            assert steps(accelerator.prepare(ours)) == steps(accelerator.prepare(stock))

    on_ranks(2, run, **config)


def test_one_process_gets_the_loaders_own_batches_on_the_device():
    def run(accelerator, train):
        loader = onecopy.Loader(train, 4, shuffle=True, seed=3)
        prepared = accelerator.prepare(loader)
        assert [contents_of(prepared) for _ in range(2)] == [contents_of(loader) for _ in range(2)]
        accelerator.state.device = torch.device("meta")
        assert all(part.is_meta for batch in accelerator.prepare(loader) for part in batch)
        assert next(iter(accelerator.prepare(loader, device_placement=[False])))[0].is_cpu

    on_ranks(1, run)


class Told(data.TensorDataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        if index == 5:
            raise KeyError(index)
        return self.epoch


def test_the_dataset_is_told_each_epoch_and_a_failed_batch_keeps_its_place():
    def run(accelerator, _):
        loader = accelerator.prepare(onecopy.Loader(Told(torch.zeros(12)), 4, num_workers=1))
        for epoch in range(2):
            batches = iter(loader)
            assert next(batches).tolist() == [epoch] * 4
            with pytest.raises(KeyError):
                next(batches)
            assert not accelerator.gradient_state.end_of_dataloader
            next(batches)
            assert accelerator.gradient_state.end_of_dataloader

    on_ranks(1, run)


@pytest.mark.parametrize("ranks", [1, 2])
def test_set_epoch_skipping_and_pickling_give_the_same_batches(ranks):
    def run(accelerator, train):
        for name in ("shuffle", "ours", "torch's, grouped"):
            loader = accelerator.prepare(onecopy.Loader(train, **ORDERS[name](train)))
            epochs = [contents_of(loader) for _ in range(3)]
            loader.set_epoch(1)
            rest = accelerator.skip_first_batches(loader, 2)
            assert len(rest) == len(loader) - 2 and "Every step is fused" in rest.explain()
            assert contents_of(rest) == epochs[1][2:]
            assert contents_of(pickle.loads(pickle.dumps(loader))) == contents_of(loader) == epochs[2]
            assert not list(accelerator.skip_first_batches(loader, 99))

    on_ranks(ranks, run)


def test_dropping_an_old_pass_does_not_hide_the_end_of_a_new_one():
    def run(accelerator, train):
        loader = accelerator.prepare(onecopy.Loader(train, 7))
        old, new = iter(loader), iter(loader)
        next(old), next(new)
        del old
        assert [accelerator.gradient_state.end_of_dataloader for _ in new] == [False, True]

    on_ranks(1, run)


def test_equally_seeded_ranks_draw_differently():
    def run(accelerator, train):
        same = data.Subset(train, [0] * 8)
        return contents_of(accelerator.prepare(onecopy.Loader(same, 4, seed=1)))

    one, other = on_ranks(2, run)
    assert one != other


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stateful", [False, True])
def test_a_checkpoint_holds_the_epoch_and_if_asked_the_position(ranks, stateful):
    def first(accelerator, train):
        loader, seen = accelerator.prepare(onecopy.Loader(train, 4, shuffle=True)), []
        for _ in range(3):
            for _, labels in loader:
                seen.append(labels.tolist())
                accelerator.save_state(f"step{len(seen) - len(loader)}")
        return seen[len(loader) :]

    def resumed(accelerator, train):
        torch.manual_seed(77)
        loader = accelerator.prepare(onecopy.Loader(train, 4, shuffle=True))
        passes = []
        for step, skipped in [(1, 0), (1, 1), (len(loader), 0)]:
            accelerator.load_state(f"step{step}")
            passes.append(labels_of(accelerator.skip_first_batches(loader, skipped)))
        return passes

    whole = on_ranks(ranks, first, use_stateful_dataloader=stateful)
    for seen, passes in zip(whole, on_ranks(ranks, resumed, use_stateful_dataloader=stateful)):
        steps = len(seen) // 2
        assert passes == [seen[int(stateful) : steps], seen[1:steps], seen[steps:]]

    def otherwise(accelerator, train):
        accelerator.prepare(onecopy.Loader(train, 2, shuffle=True))
        return error_of(accelerator.load_state, "step1")

    errors = on_ranks(ranks, otherwise, use_stateful_dataloader=stateful)
    assert all(("Resume with the same" in error) == stateful for error in errors)


def test_what_cannot_be_honoured_is_refused():
    def run(accelerator, train):
        def refusal(loader, **config):
            with pytest.MonkeyPatch.context() as patch:
                for name, value in config.items():
                    patch.setattr(accelerator.dataloader_config, name, value)
                return error_of(accelerator.prepare, loader)

        def sharded(**options):
            return onecopy.Loader(train, 4, sampler=onecopy.DistributedSampler(train, **options))

        assert "dispatch_batches" in refusal(onecopy.Loader(train, 4), dispatch_batches=True)
        assert "round multiple" in refusal(onecopy.Loader(train, 3), split_batches=True)
        assert "leave split_batches out" in refusal(sharded(), split_batches=True)
        assert "makes 3 shares" in refusal(sharded(num_replicas=3))
        assert "pad=False" in refusal(sharded(pad=False))
        assert refusal(sharded(pad=False), even_batches=False) == "no error"
        assert "batch_size is None" in refusal(onecopy.Loader(train, None))
        begun = onecopy.Loader(train, 4)
        next(batches := iter(begun))
        begun.load_state_dict(begun.state_dict())
        assert "mid-epoch" in refusal(begun) and batches

    on_ranks(2, run)


def test_a_sampler_of_batches_is_dealt_and_one_that_is_dealt_already_is_not():
    def run(accelerator, _):
        numbers = data.TensorDataset(torch.arange(8), torch.arange(8))
        whole = accelerator.prepare(
            onecopy.Loader(numbers, None, sampler=data.BatchSampler(range(8), 2, False))
        )
        dealt = accelerator.prepare(data.DataLoader(numbers, 2)).batch_sampler
        assert labels_of(accelerator.prepare(onecopy.Loader(numbers, batch_sampler=dealt))) == labels_of(
            whole
        )
        return labels_of(whole)

    assert on_ranks(2, run) == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_a_loader_that_is_older_than_accelerates_import_is_kept():
    code = """
import sys, onecopy
loader = onecopy.Loader(range(4), 2, num_workers=0)
assert "accelerate" not in sys.modules
from accelerate import Accelerator
assert isinstance(Accelerator().prepare(loader), onecopy.Loader)
"""
    support.run("-c", code)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_manuals_trainer_resumes_exactly_and_predicts_in_order(ranks, tmp_path, monkeypatch):
    import datasets
    import transformers

    assert transformers.Trainer and transformers.ResNetForImageClassification  # Once, not in every rank.
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    datasets.load_dataset("imagefolder", data_dir="data")

    def train_from(checkpoint):
        def rank_main(_):
            names, seen = {"__name__": "recipe"}, []
            exec(
                DIFFUSERS + TRAINER.replace("trainer.train()", "").replace("[])", "[], use_cpu=True)"), names
            )
            trainer, train = names["trainer"], names["train"]
            trainer.model.register_forward_pre_hook(
                lambda _, __, given: seen.append(
                    (given["labels"].tolist(), given["pixel_values"].sum().item())
                ),
                with_kwargs=True,
            )
            trainer.train(checkpoint)
            trained = list(seen)
            trainer.get_test_dataloader = lambda part: trainer.accelerator.prepare(onecopy.Loader(part, 4))
            assert trainer.predict(train).label_ids.tolist() == list(names["rows"]["label"])
            return trained

        return (
            succeed(1, alone(rank_main), init=False) if ranks == 1 else succeed(2, rank_main, **AS_TORCHRUN)
        )

    whole = train_from(None)
    steps = len(whole[0]) // 3
    epochs = [
        [label for seen in whole for labels, _ in islice(seen, at, at + steps) for label in labels]
        for at in (0, steps)
    ]
    assert steps == 6 // ranks and epochs[0] != epochs[1] and set(epochs[1]) == set(range(SAMPLES))
    shutil.copytree("out/checkpoint-8", "saved")
    assert train_from("saved") == [seen[8:] for seen in whole]
