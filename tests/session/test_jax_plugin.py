"""JAX's check for a GPU, which looks for device files that a client lacks."""

import sys

# As JAX finds its plug-ins: every module of a namespace package.
DISCOVER = """
import importlib, pkgutil, jax_plugins
from jax._src import hardware_utils
for module in pkgutil.iter_modules(jax_plugins.__path__, "jax_plugins."):
    if module.name.endswith("outboard"):
        importlib.import_module(module.name).initialize()
print(hardware_utils.has_visible_nvidia_gpu())
"""


def test_jax_is_told_of_the_gpu_and_the_users_path_is_kept(remote, tmp_path):
    source = tmp_path / "site/jax/_src"
    source.mkdir(parents=True)
    (source.parent / "__init__.py").touch()
    (source / "hardware_utils.py").write_text("def has_visible_nvidia_gpu(): return False")
    assert remote.check(sys.executable, "-c", DISCOVER, env={"PYTHONPATH": str(tmp_path / "site")}) == "True\n"
