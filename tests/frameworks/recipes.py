"""The Python blocks of docs/recipes.md, by their headings."""

import re

from support import ROOT

RECIPES = {
    section.split("\n", 1)[0]: "".join(blocks)
    for section in re.split(r"^#{2,3} ", (ROOT / "docs" / "recipes.md").read_text(), flags=re.M)
    if (blocks := re.findall(r"^```python\n(.*?)^```", section, flags=re.M | re.S))
}
FRAMEWORKS = ["DDP", "Lightning Trainer", "Fabric", "Accelerate", "StatefulDataLoader"]
SOURCES = ["Hugging Face datasets", "HDF5", "COCO", "A pandas frame", "Audio"]
