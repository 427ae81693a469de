"""The programs in the folders of examples/, by their names."""

from support import ROOT

RECIPES = {path.stem: path.read_text() for path in (ROOT / "examples").glob("*/*.py")}
TRAINING = ["timm_recipe", "torchvision_presets", "several_views", "mixup_on_the_device"]
FRAMEWORKS = ["ddp", "lightning_trainer", "fabric_loop", "accelerate_loop", "stateful_dataloader"]
HUGGING_FACE = ["diffusers_data", "transformers_trainer"]
