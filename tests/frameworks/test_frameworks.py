import importlib
import re
from pathlib import Path

import pytest
import support
import torch
from support.ranks import succeed
from support.recipes import FRAMEWORKS, HUGGING_FACE, RECIPES, TRAINING

import onecopy

SAMPLES, STEPS = 24, 3  # An epoch has STEPS batches of 4 on each of two ranks.
AS_TORCHRUN = {"init": False, "TORCHELASTIC_RUN_ID": "test", "ACCELERATE_USE_CPU": "true"}


class Preempted(Exception):
    pass


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """A class for each image, so that a label names its sample."""
    for framework in ("lightning", "accelerate", "torchdata.stateful_dataloader"):
        importlib.import_module(framework)  # Once, not in every forked rank.
    support.make_folder(tmp_path / "data" / "train", classes=SAMPLES, each=1)
    monkeypatch.chdir(tmp_path)


def train_by(recipe, *, stop_after=None, ranks=2):
    """Run a recipe as it is written. Its loss function notes each batch, and may end the run."""

    def rank_main(rank):
        names, batches = {"__name__": "recipe"}, []

        def noting(scores, labels):
            if len(batches) == stop_after:
                raise Preempted
            batches.append(labels.tolist())
            return torch.nn.functional.cross_entropy(scores, labels)

        names["cross_entropy"] = noting
        try:
            exec(recipe.replace("from torch.nn.functional import cross_entropy", ""), names)
        except Preempted:
            if ranks > 1:
                torch.distributed.barrier()
        loader = names["trainer"].train_dataloader if "trainer" in names else names["loader"]
        plan = loader.explain() if isinstance(loader, onecopy.Loader) else None
        return batches, names["train"]._machine_cache.store.segment.inode(), plan

    return succeed(ranks, rank_main, **(AS_TORCHRUN if ranks > 1 else {"init": False}))


def assert_fresh_whole_epochs(per_rank, steps=STEPS):
    assert {len(batches) for batches in per_rank} == {3 * steps}
    epochs = [
        tuple(label for batches in per_rank for batch in batches[start : start + steps] for label in batch)
        for start in range(0, 3 * steps, steps)
    ]
    assert len(set(epochs)) == 3 and all(sorted(epoch) == list(range(SAMPLES)) for epoch in epochs)


def test_every_recipe_is_run():
    sources = (Path(__file__).parent / "test_sources.py").read_text()
    others = {name for name in RECIPES if f'follow("{name}"' not in sources}
    assert others == {*TRAINING, *FRAMEWORKS, *HUGGING_FACE}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_ranks_share_cover_reshuffle_and_resume(framework):
    """Stopped twice: one step into epoch 1, and at its end."""
    runs = [train_by(RECIPES[framework], stop_after=steps) for steps in (STEPS + 1, STEPS - 1, None)]
    assert_fresh_whole_epochs([[batch for run in runs for batch in run[rank][0]] for rank in range(2)])
    for (_, one, plan), (_, other, _) in runs:
        assert one == other
        if framework != "stateful_dataloader":
            assert "thread" in plan.splitlines()[0] and re.search("RandomResizedCrop +fused", plan), plan


@pytest.mark.parametrize(
    "order",
    ["sampler=onecopy.MachineSampler(train)", "sampler=range(24)"],
)
def test_the_trainer_resumes_with_other_samplers(order):
    recipe = RECIPES["lightning_trainer"].replace("shuffle=True", order)
    runs = [train_by(recipe, stop_after=steps) for steps in (STEPS + 1, None)]
    assert_fresh_whole_epochs([[batch for run in runs for batch in run[rank][0]] for rank in range(2)])


@pytest.mark.parametrize("when", ["onecopy.Loader", "importlib.reload(onecopy.loader.loader).Loader"])
def test_the_trainer_keeps_a_loaders_arguments_whenever_it_is_imported(when):
    recipe = RECIPES["lightning_trainer"].replace("onecopy.Loader(train,", f"{when}(train, seed=5,")
    recipe = f"import importlib, onecopy.loader.loader\n{recipe}assert trainer.train_dataloader.seed == 5"
    assert_fresh_whole_epochs([batches for batches, _, _ in train_by(recipe)])


def test_the_trainer_resumes_on_one_device():
    recipe = RECIPES["lightning_trainer"].replace("devices=2", "devices=1")
    runs = [train_by(recipe, stop_after=steps, ranks=1) for steps in (2 * STEPS + 1, 2 * STEPS - 1, None)]
    assert_fresh_whole_epochs([[batch for run in runs for batch in run[0][0]]], 2 * STEPS)


def test_the_ddp_recipe_runs_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(RECIPES["ddp"])
    support.run("train.py", ranks=2)
    assert torch.load("last.pt")["loader"]["epoch"] == 2


def three_epochs(loader):
    return [labels.tolist() for _ in range(3) for _, labels in loader]


def test_fabrics_wrapper_shards_once_and_cannot_drop_a_position_silently():
    def rank_main(rank):
        import lightning

        names = {}
        exec(RECIPES["fabric_loop"].split("fabric = ")[0], names)
        fabric, train = lightning.Fabric(accelerator="cpu", devices=2), names["train"]
        fabric.launch()
        own = onecopy.Loader(train, 4, sampler=onecopy.DistributedSampler(train))
        wrapped = fabric.setup_dataloaders(onecopy.Loader(train, 4, shuffle=True), own)
        assert "thread" in wrapped[0]._dataloader.explain()
        batches = [three_epochs(loader) for loader in wrapped]
        next(iter(own))
        own.load_state_dict(own.state_dict())
        with pytest.warns(onecopy.OnecopyWarning, match="position in epoch 3 is dropped"):
            next(iter(fabric.setup_dataloaders(own)))
        return batches

    for per_rank in zip(*succeed(2, rank_main, **AS_TORCHRUN)):
        assert_fresh_whole_epochs(per_rank)


def test_accelerate_checkpoints_a_loader_that_is_left_out_of_prepare():
    recipe = RECIPES["accelerate_loop"].replace("model, optimizer, loader", "model, optimizer")
    recipe = recipe.replace(
        "shuffle=True)",
        "sampler=onecopy.DistributedSampler(train), device=accelerator.device)\n"
        "accelerator.register_for_checkpointing(loader)",
    )
    runs = [train_by(recipe, stop_after=steps) for steps in (STEPS + 1, None)]
    assert_fresh_whole_epochs([[batch for run in runs for batch in run[rank][0]] for rank in range(2)])
