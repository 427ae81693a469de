"""A transform as a row of steps, which can be cut in two: torchvision's, Albumentations' and MONAI's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torchvision import transforms
from torchvision.transforms import v2

from onecopy.attributes import attributes, copy_with, package_of
from onecopy.identity.draws.generators import is_generator_type

Step = Callable[..., Any]

_TORCH_CONTAINERS = (transforms.Compose, v2.Compose, torch.nn.Sequential)


class Arguments(NamedTuple):
    """Those of one call of a transform."""

    positional: tuple[Any, ...]
    named: dict[str, Any]

    def pass_to(self, function: Step) -> Any:
        return function(*self.positional, **self.named)


class StepList:
    """Any callable is a pipeline, if only of one step. Subclasses of `Compose` may call theirs in any way."""

    def __init__(self, transform: Step) -> None:
        self.transform: Any = transform
        self.is_monai = _is_monai_compose(transform)
        self._is_albumentations = _is_albumentations_compose(transform)
        self.steps: list[Any] = steps_of(transform)

    @property
    def options(self) -> object:
        """The settings of the whole that bear on what its steps do."""
        if self._is_albumentations:
            formats = {
                name: each.params.to_dict_private() for name, each in self.transform.processors.items()
            }
            return formats, self.transform.additional_targets
        return _options(self.transform) if self.is_monai else None

    def part(self, start: int, end: int | None = None) -> Step:
        """Return a transform of the same kind that runs some of the steps. It shares them with the whole."""
        steps = self.steps[start:end]
        if self.is_monai or self._is_albumentations:
            twin = copy_with(self.transform, lambda item: item)  # Its own ways would seed the steps anew.
            twin.transforms = type(self.transform.transforms)(steps)
            if self._is_albumentations and end is not None:
                twin.py_random = _NoChance()
            return twin  # type: ignore[no-any-return]
        if type(self.transform) is torch.nn.Sequential:
            return torch.nn.Sequential(*steps)
        if type(self.transform) in _TORCH_CONTAINERS and steps:
            return type(self.transform)(steps)  # type: ignore[no-any-return]
        return steps[0] if steps else self.transform  # type: ignore[no-any-return]

    def advance(self, part: Step, arguments: Arguments) -> Arguments:
        """Run a part, and return the arguments for the steps that follow it."""
        result = arguments.pass_to(part)
        if self._is_albumentations:
            return Arguments((), result)
        if len(arguments.positional) > 1:
            return Arguments(tuple(result), arguments.named)
        if arguments.positional:
            return Arguments((result,), arguments.named)
        return Arguments((), dict.fromkeys(arguments.named, result))


def steps_of(transform: Any) -> list[Any]:
    """Flatten nested `Compose`s."""
    if transform is None:
        return []
    if type(transform) in _TORCH_CONTAINERS:
        return _flatten(transform, lambda step: type(step) in _TORCH_CONTAINERS)
    if _is_albumentations_compose(transform):
        return list(transform.transforms)
    if _is_monai_compose(transform):
        return _flatten(
            transform, lambda step: _is_monai_compose(step) and _options(step) == _options(transform)
        )
    return [transform]


def lists_of_steps(transform: Any) -> list[tuple[Any, str]]:
    """Return each `Compose` that `steps_of` may look into, with the name under which it holds its steps."""
    if type(transform) is torch.nn.Sequential:
        name, steps = "_modules", list(transform)
    elif (
        type(transform) in _TORCH_CONTAINERS
        or _is_albumentations_compose(transform)
        or _is_monai_compose(transform)
    ):
        name, steps = "transforms", transform.transforms
    else:
        return []
    return [(transform, name), *(each for step in steps for each in lists_of_steps(step))]


def without_idle_draws(transform: Any) -> Any:
    """Return an equal transform that draws only where a step does."""
    return (
        StepList(transform).part(0, len(transform.transforms))
        if _is_albumentations_compose(transform)
        else transform
    )


def looks_random(step: Step) -> bool:
    """Catch a step that happens not to draw for the probes, such as a crop as large as they are."""
    state, package = attributes(step), package_of(type(step))
    if isinstance(chance := state.get("p"), float) and 0 < chance < 1:
        return True
    if (monai := sys.modules.get("monai.transforms")) and isinstance(step, monai.RandomizableTrait):
        return not _is_monai_compose(step) or any(map(looks_random, step.transforms))
    if package in ("torchvision", "albumentations") and type(step).__name__.startswith("Random"):
        return True
    return package == "albumentations" and any(map(looks_random, state.get("transforms", ())))


def holds_generator(step: Step) -> bool:
    """Tell whether a step has a generator that it may need. Each of Albumentations' has two regardless."""
    held = attributes(step)
    is_needless = "py_random" in held or _is_monai_compose(step)
    return not is_needless and any(is_generator_type(type(value)) for value in held.values())


class _NoChance:
    """Stands for the generator that Albumentations' `Compose` asks at every call, even where p is 1."""

    def random(self) -> float:
        return 0.0


def _flatten(transform: Any, is_container: Callable[[Any], bool]) -> list[Any]:
    steps = transform if type(transform) is torch.nn.Sequential else transform.transforms
    return [
        each for step in steps for each in (_flatten(step, is_container) if is_container(step) else [step])
    ]


def _is_albumentations_compose(transform: Any) -> bool:
    is_compose = type(transform) is getattr(sys.modules.get("albumentations"), "Compose", None)
    if not is_compose or transform.p < 1 or getattr(transform, "save_applied_params", False):
        return False
    # Each part would filter boxes and keypoints at its end, where the whole may do so only once.
    return all(getattr(each.params, "check_each_transform", True) for each in transform.processors.values())


def _is_monai_compose(transform: object) -> bool:
    return type(transform) is getattr(sys.modules.get("monai.transforms"), "Compose", None)


def _options(compose: object) -> list[object]:
    return [getattr(compose, name, None) for name in ("map_items", "unpack_items", "lazy", "overrides")]
