"""scikit-build-core, after the set-up script's downloads: pip may be building a fresh clone, which has none."""

import subprocess
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def build_wheel(*arguments: Any, **keywords: Any) -> Any:
    subprocess.run(["scripts/fetch", "cuda-headers", "yyjson"], check=True)
    return build.build_wheel(*arguments, **keywords)
