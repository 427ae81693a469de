"""Running one list of transform steps on one image: fused where they are known, else as written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from onecopy.datasets.samples import holder_of, replace_first, transform_first
from onecopy.imaging.decode import Jpeg
from onecopy.imaging.deferred import Deferred, realized
from onecopy.imaging.forms import Form, form_of, from_pixels, to_pixels
from onecopy.loading.dice import Dice
from onecopy.loading.steps.registry import Patch, Run, compile_run, fuse, is_known
from onecopy.memory.libc import Bytes


class Draft:
    """An image that has been through its steps, but is still bytes: floats are made in the batch."""

    __slots__ = ("form", "info", "patches", "pixels")

    def __init__(
        self, pixels: Bytes | Deferred, form: Form, patches: Sequence[Patch] = (), info: Any = None
    ) -> None:
        self.pixels = pixels
        self.form = form
        self.patches = patches
        self.info = info  # of a PIL image: an unknown step may read its EXIF data

    def finished(self) -> Any:
        """Return what torchvision would have."""
        image = from_pixels(realized(self.pixels), self.form)
        if self.patches:
            write_patches(self.patches, image.numpy())
        if self.info and self.form.kind == "pil":
            image.info = self.info
        return image


def write_patches(patches: Sequence[Patch], planes: Any) -> None:
    for (top, left, height, width), values in patches:
        planes[:, top : top + height, left : left + width] = values


def draft_of(sample: Any) -> Draft | None:
    image = sample[0] if holder_of(sample) else sample
    return image if type(image) is Draft else None


def finished(sample: Any) -> Any:
    """Return a sample as the dataset itself would have."""
    draft = draft_of(sample)
    if draft is None:
        return sample
    return draft.finished() if draft is sample else replace_first(sample, draft.finished())


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


class Recipe:
    def __init__(self, steps: list[Any]) -> None:
        self.steps = steps
        self._runs: dict[tuple[int, Form], Run] = {}

    def run_from(self, position: int, form: Form) -> Run:
        if (position, form) not in self._runs:
            self._runs[position, form] = compile_run(self.steps[position:], form)
        return self._runs[position, form]

    def obstacle(self, form: Form | None) -> str:
        """Return why images of this form cannot be finished on threads, or nothing if they can."""
        for step, reason, _ in self.explain(form):
            if reason:
                return f"{name_of(step)} runs as written"
        ends_in_tensor = form is not None and self.run_from(0, form).form.is_tensor
        return "" if ends_in_tensor else "the transform does not end in a tensor"

    def on_pixels(
        self, image: Bytes | Jpeg, run: Run, dice: Dice, position: int = 0, info: Any = None
    ) -> Any:
        """Apply a run that starts at `position`, then all that follows it."""
        pixels: Any = image
        for operation in run.operations:
            pixels = operation(pixels, dice)
        draft = Draft(pixels, run.form, (), info)
        if run.patchings:
            patches: list[Patch] = []
            draft.patches = patches
            for patching in run.patchings:
                patching(patches, pixels.shape, dice)
        if not run.obstacle:
            return draft
        position += run.count
        return self.on_value(self.steps[position](draft.finished()), dice, position + 1)

    def on_value(self, value: Any, dice: Dice, start: int = 0) -> Any:
        """Apply the steps from `start` on. What an unknown step returns decides what can be fused next."""
        for position in range(start, len(self.steps)):
            step = self.steps[position]
            if is_known(step) and (form := form_of(value)) and (run := self.run_from(position, form)).count:
                info = value.info if form.kind == "pil" else None
                return self.on_pixels(to_pixels(value, form), run, dice, position, info)
            value = step(value)
        return value

    def on_first(self, sample: Any, dice: Dice) -> Any:
        """Apply the steps as `transform=` does."""
        return transform_first(sample, lambda value: self.on_value(value, dice))

    def explain(self, form: Form | None) -> Iterator[tuple[Any, str, bool]]:
        """Yield each step, why it runs as written ("" if it is fused), and whether it acts on floats."""
        position = 0
        while position < len(self.steps):
            if form is None:
                known = is_known(self.steps[position])
                yield (
                    self.steps[position],
                    "its input is not an 8-bit image" if known else "its type is not one that onecopy knows",
                    False,
                )
                position += 1
                continue
            run = self.run_from(position, form)
            for step in self.steps[position : position + run.count]:
                fused = fuse(step, form)
                form = fused.form
                yield step, "", form.floats is not None and fused.operation is None
            position += run.count
            if run.obstacle:
                yield self.steps[position], run.obstacle, False
                position += 1
                form = run.form if run.form.floats is None else None
