"""Whole programs on a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import support
from support.running import command_line

PROGRAMS = Path(__file__).with_name("gpu_programs.py")

pytestmark = pytest.mark.cuda


@pytest.fixture
def photos(tmp_path):
    return support.make_folder(tmp_path / "photos", each=16)


@pytest.mark.parametrize(
    "program", ["training", "accelerate", "lightning", "after_the_model", "features", "shared"]
)
def test_a_program_gets_what_it_would_without_onecopy(photos, program, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic products
    support.run(PROGRAMS, program, photos)


def test_ranks_agree_beside_a_group_on_nccl(photos):
    support.run(PROGRAMS, "nccl", photos, ranks=1)


def test_the_ddp_example_trains(photos):
    assert "epoch 1: loss" in support.run(support.ROOT / "examples/ddp_training.py", photos, ranks=1)


def test_pinned_batches_stay_the_same_under_run(photos):
    command = [*command_line("run"), sys.executable, PROGRAMS, "pinned", photos]
    served = subprocess.run(command, capture_output=True, text=True, env=support.environment(), timeout=240)
    assert served.stdout == support.run(PROGRAMS, "pinned", photos), served.stderr
