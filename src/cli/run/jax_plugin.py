"""JAX takes a machine without /dev/nvidia* for one without a GPU, and quietly uses the CPU. This tells it otherwise.

`outboard run` puts it on PYTHONPATH as `jax_plugins.outboard`, which JAX, and nothing else, imports.
"""


def initialize() -> None:
    from jax._src import hardware_utils

    hardware_utils.has_visible_nvidia_gpu = lambda: True
