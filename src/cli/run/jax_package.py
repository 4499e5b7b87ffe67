"""Gives JAX's profiler Outboard's CUPTI, by loading a library of that name before JAX's CUDA plug-in loads NVIDIA's.

It is installed as `jax_plugins/__init__.py`, which JAX imports before any of its plug-ins.
"""

import ctypes
import pkgutil
from pathlib import Path

__path__ = pkgutil.extend_path(__path__, __name__)  # type: ignore[has-type]  # noqa: F821

_here = Path(__file__).parent
for _library in (_here.parents[1] / "liboutboard_cupti.so", *_here.glob("libcupti.so.*")):
    ctypes.CDLL(str(_library))
