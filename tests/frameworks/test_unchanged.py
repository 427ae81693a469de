"""timm, Trainer, diffusers and Ultralytics under `onecopy run`, beside the same programs alone."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import support
import torch
from support.running import command_line

PROGRAMS = Path(__file__).with_name("unchanged_programs.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
PHOTOS = 16
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}
TINY_YOLO = (
    "nc: 1\nbackbone:\n" + "  - [-1, 1, Conv, [8, 3, 2]]\n" * 5 + "head: [[[3, 4], 1, Detect, [nc]]]\n"
)


@pytest.fixture
def data(tmp_path):
    for photo in support.make_folder(tmp_path / "images", classes=2, each=PHOTOS // 2).rglob("*.jpg"):
        boxes = tmp_path / "labels" / photo.parent.name / f"{photo.stem}.txt"
        boxes.parent.mkdir(parents=True, exist_ok=True)
        boxes.write_text("0 0.5 0.5 0.4 0.6\n")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [thing]\n")
    (tmp_path / "model.yaml").write_text(TINY_YOLO)
    return tmp_path


def train(data, ranks, name, *prefix):
    """Return what each rank saw, and what the job printed as errors."""
    output = data / name
    (output / "Ultralytics").mkdir(parents=True)
    (output / "Ultralytics/Arial.ttf").touch()  # It would download this.
    settings = {variable: str(output) for variable in ("HF_HOME", "YOLO_CONFIG_DIR", "MPLCONFIGDIR")}
    command = [*prefix, sys.executable, *(TORCHRUN if ranks > 1 else []), PROGRAMS, data, output]
    environment = support.environment(**OFFLINE, **settings)
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=output, timeout=280)
    assert done.returncode == 0, done.stderr[-8000:]
    return [torch.load(output / f"rank{rank}.pt") for rank in range(ranks)], done.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_frameworks_get_the_same_batches_from_the_cache(data, ranks):
    alone, _ = train(data, ranks, "alone")
    served, report = train(data, ranks, "served", *command_line("run"))
    for expected, found in zip(alone, served):
        for program, epochs in {"timm_loader": 2, "trainer": 2, "diffusion": 2, "yolo": 3}.items():
            batches = found[program]["batches"]
            assert sum(len(images) for images, _ in batches) == epochs * PHOTOS // ranks, program
            torch.testing.assert_close(
                {program: batches}, {program: expected[program]["batches"]}, rtol=0, atol=0
            )
            assert expected[program]["has_read_again"]
            # Ultralytics reads each file itself, and hands OpenCV the bytes.
            assert found[program]["has_read_again"] == (program == "yolo"), program
    assert re.search(r"YOLODataset.*\n.*reads by cv2.imdecode, [1-9]\d*% hits", report), report
    assert "Fused: RandomResizedCropAndInterpolation" in report and "onecopy could not" not in report, report
