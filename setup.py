"""Builds the C extension. All else about the package is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

# The buffer protocol joined the stable ABI in 3.11, so 3.10 gets a build of its own.
STABLE_ABI = sys.version_info >= (3, 11)

kernels = Extension(
    "onecopy.transforms.imaging._kernels",
    sources=sorted(glob("csrc/*.c")),
    depends=sorted(glob("csrc/*.h")),
    libraries=["m"],
    # A fused multiply-add rounds once in place of twice, so results would differ from CPU to CPU.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    py_limited_api=STABLE_ABI,
    optional=True,  # Without a compiler, the package installs all the same.
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {})
