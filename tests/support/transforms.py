"""Comparing a fused transform with its library under one seed."""

import platform
import random

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import functional

import onecopy
from onecopy.system.torch_internals import tree_flatten
from onecopy.transforms.lazy_image import finished
from onecopy.transforms.pipeline import Pipeline
from onecopy.transforms.random_source import GLOBAL_GENERATORS
from support import photo

IMAGES = [photo(0, 96, 128), photo(1, 131, 90), photo(2, 64, 64), photo(3, 75, 101)]
WARP_ERROR = 0 if platform.machine() == "x86_64" else 1  # Other builds of the libraries round otherwise.
INPUTS = {
    "pil": lambda image: image,
    "gray": lambda image: image.convert("L"),
    "tensor": functional.pil_to_tensor,
}


def seeded(function, seed, *args, **kwargs):
    """Return a call's result, and the next number from each global generator."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return function(*args, **kwargs), (random.random(), np.random.random(), torch.rand(1).item())


def wholly_fused(transform):
    """Like `fuse`, but it raises if any step would run as written."""
    pipeline = Pipeline(transform)
    return lambda *args: finished(pipeline.run_fused(GLOBAL_GENERATORS, *args))


def image_errors(ours, theirs, level=1 / 255):
    """Compare two samples, and return each image's mean error. `level` is one byte's worth of a float."""
    (our_leaves, our_structure), (their_leaves, their_structure) = tree_flatten(ours), tree_flatten(theirs)
    assert our_structure == their_structure
    errors = []
    for our, their in zip(our_leaves, their_leaves):
        assert type(our) is type(their)
        if isinstance(their, Image.Image):
            assert (our.mode, our.size) == (their.mode, their.size)
            differences = np.abs(np.asarray(our, float) - np.asarray(their, float))
            errors.append(differences.mean() if differences.size else 0)
        elif isinstance(their, torch.Tensor):
            assert (our.dtype, our.shape, vars(our)) == (their.dtype, their.shape, vars(their))
            is_image = type(their) in (torch.Tensor, tv_tensors.Image) and their.dtype != torch.int64
            if is_image and their.ndim == 3:
                error = (our.double() - their.double()).abs().mean().item()
                errors.append(error / level if their.is_floating_point() else error)
            else:
                torch.testing.assert_close(
                    our, their, rtol=0, atol=1e-3 if their.shape[-1:] in ((2,), (4,)) else 0
                )
        else:
            assert np.array_equal(our, their)
    return errors


def assert_like_library(
    transform, samples, *, fast=None, seeds=3, wholly=True, level=1 / 255, mean=1, worst=4
):
    """Check the draws, and the promised limits: 1/255 over all images, and 4/255 for any one.

    Each sample is a tuple of arguments, or one argument.
    """
    fast = fast or (wholly_fused(transform) if wholly else onecopy.fuse(transform))
    errors = []
    for seed, sample in enumerate(list(samples) * seeds):
        args = sample if type(sample) is tuple else (sample,)
        (ours, our_draws), (theirs, their_draws) = seeded(fast, seed, *args), seeded(transform, seed, *args)
        assert our_draws == their_draws
        errors += image_errors(ours, theirs, level)
    assert np.mean(errors) <= mean and max(errors) <= worst, (np.mean(errors), max(errors))
