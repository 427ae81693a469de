"""The Python blocks of docs/recipes.md and docs/datasets.md, by their headings."""

import re

from support import ROOT

RECIPES = {
    section.split("\n", 1)[0]: "".join(blocks)
    for page in ("recipes.md", "datasets.md")
    for section in re.split(r"^#{2,3} ", (ROOT / "docs" / page).read_text(), flags=re.M)
    if (blocks := re.findall(r"^```python\n(.*?)^```", section, flags=re.M | re.S))
}
TRAINING = [
    "timm's training script",
    "torchvision's reference presets",
    "SimCLR and DINO",
    "MixUp on the device",
]
FRAMEWORKS = ["DDP", "Lightning Trainer", "Fabric", "Accelerate", "StatefulDataLoader"]
