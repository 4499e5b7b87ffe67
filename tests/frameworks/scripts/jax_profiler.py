"""Profiles a function that was compiled before, and one that is compiled meanwhile. Prints what the GPU's rows show."""

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax
import jax.numpy as jnp


@jax.jit
def early(values):
    return jnp.tanh(values * 2).sum(0) + jnp.sort(values, 0).max()


@jax.jit
def late(values):
    return jnp.sort(values + 1, 1).min(0) * jnp.cos(values).sum()


ones = jnp.ones((512, 512))
early(ones).block_until_ready()
for _ in range(2):
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            results = jax.device_get([early(ones), late(ones)])
        events = json.loads(gzip.decompress(next(Path(folder).rglob("*.trace.json.gz")).read_bytes()))["traceEvents"]
    gpus = {each["pid"] for each in events if each.get("name") == "process_name" and "GPU" in each["args"]["name"]}
    work = [each for each in events if each.get("pid") in gpus and each.get("ph") == "X"]
    modules = {each["args"].get("hlo_module") for each in work if "kernel_details" in each["args"]}
    print(sorted(modules & {"jit_early", "jit_late"}), any(each["name"] == "MemcpyD2H" for each in work))
    print(*(each["name"] for each in work), file=sys.stderr)
