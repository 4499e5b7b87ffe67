"""Jobs on large managed and mapped memory, for `everyday.py --jobs-file`."""

from __future__ import annotations

import ctypes
import dataclasses
from typing import Any

import everyday_jobs
from everyday_jobs import Timing, ready_torch, timed

GIB = 1 << 30
WORDS = 64 << 20

JOBS = {"managed-array": everyday_jobs.managed_array}


def job(function: Any) -> Any:
    JOBS[function.__name__.replace("_", "-")] = function
    return function


def on_host(array: Any) -> Any:
    """A NumPy view of a CuPy array in managed memory."""
    import numpy as np

    return np.frombuffer((ctypes.c_char * array.nbytes).from_address(array.data.ptr), array.dtype)


@job
def paged_adamw() -> Timing:
    """A step of bitsandbytes' PagedAdamW32bit, whose 1 GiB of state is in managed memory."""
    torch = ready_torch()
    import bitsandbytes

    with torch.device("cuda"):
        model, x = (
            torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(8))),
            torch.randn(64, 4096),
        )
    optimizer = bitsandbytes.optim.PagedAdamW32bit(model.parameters(), 1e-5)

    def step() -> Any:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return timed(step, warm=5, repeats=100)


@job
def rmm_managed_pool() -> Timing:
    """Sorting and summing 128 MiB arrays from an RMM pool of 2 GiB of managed memory."""
    import cupy as cp
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator

    rmm.reinitialize(pool_allocator=True, managed_memory=True, initial_pool_size=2 * GIB, maximum_pool_size=2 * GIB)
    cp.cuda.set_allocator(rmm_cupy_allocator)
    x = cp.arange(32 << 20, dtype="i4") * 1664525
    return timed(lambda: int(cp.sort(x ^ (x >> 7))[::3].sum()), warm=5, repeats=100)


def small_waits() -> Timing:
    import cupy as cp

    x = cp.zeros(1, "f")
    return timed(lambda: float(cp.add(x, 1, out=x)[0]), warm=500, repeats=5000)


@job
def bare_wait() -> Timing:
    """A launch and a read."""
    return small_waits()


@job
def wait_beside_idle_memory() -> Timing:
    """The same, beside 2 GiB of managed and 8 GiB of mapped memory that kernels have written."""
    import cupy as cp

    managed = cp.cuda.malloc_managed(2 * GIB)
    mapped = cp.cuda.runtime.hostAlloc(8 * GIB, cp.cuda.runtime.hostAllocMapped)
    managed.memset(1, 2 * GIB)
    cp.cuda.runtime.memset(mapped, 1, 8 * GIB)
    return small_waits()


def rewritten_array(is_managed: bool) -> tuple[Any, Any]:
    """256 MiB that do not compress, and a function that has a kernel change every word."""
    import cupy as cp

    if is_managed:
        cp.cuda.set_allocator(cp.cuda.MemoryPool(cp.cuda.malloc_managed).malloc)
    x = cp.random.RandomState(0).randint(0, 1 << 32, WORDS, "u4")

    def rewrite() -> None:
        cp.add(x, 0x01010101, out=x)
        cp.cuda.runtime.deviceSynchronize()

    return x, rewrite


@job
def read_one_word() -> Timing:
    """A kernel rewrites the array in managed memory, and the host reads a word that it has not read before."""
    x, rewrite = rewritten_array(is_managed=True)
    words, places = on_host(x), iter(range(12345, WORDS, WORDS // 30))
    return timed(lambda: rewrite() or int(words[next(places)]), warm=5, repeats=20)


def time_reading(rewrite: Any, read: Any) -> Timing:
    """The best of four, each after a kernel has rewritten the array."""
    timings = []
    for _ in range(4):
        rewrite()
        timings.append(timed(read))
    return dataclasses.replace(min(timings, key=lambda timing: timing.ms), check=timings[-1].check)


@job
def read_all() -> Timing:
    """The host finds the largest word of that array."""
    x, rewrite = rewritten_array(is_managed=True)
    return time_reading(rewrite, on_host(x).max)


@job
def download_all() -> Timing:
    """The same with device memory, and a copy to a new NumPy array."""
    x, rewrite = rewritten_array(is_managed=False)
    return time_reading(rewrite, lambda: x.get().max())


@job
def pinned_token_table() -> Timing:
    """As in vLLM: a graph of 16 layers stores 8 tokens in a pinned table of 512 MiB, and the host 4 others."""
    torch = ready_torch()
    requests, context = 1024, 128 << 10
    table = torch.zeros(requests, context, dtype=torch.int32, pin_memory=True)
    interface = {"shape": (requests * context,), "typestr": "<i4", "data": (table.data_ptr(), False), "version": 2}
    on_device = torch.as_tensor(type("View", (), {"__cuda_array_interface__": interface})(), device="cuda")
    with torch.device("cuda"):
        weights, x = torch.randn(16, 8192, 8192, dtype=torch.half) / 90, torch.randn(8, 8192, dtype=torch.half)
        places = torch.arange(8) * 37 * context

    def decode() -> Any:
        hidden = x
        for weight in weights:
            hidden = hidden @ weight
        tokens = hidden.argmax(1).int() + on_device[places + context]
        on_device[places] = tokens
        places.add_(1)
        return tokens

    decode()
    graph, host, steps = torch.cuda.CUDAGraph(), table.numpy(), iter(range(1, context))
    with torch.cuda.graph(graph):
        tokens = decode()

    def step() -> Any:
        position = next(steps)
        host[1 : 4 * 37 : 37, position] = position
        graph.replay()
        return sum(tokens.tolist()) + int(host[0, position])

    return timed(step, warm=20, repeats=2000)


@job
def pass_after_prefetch() -> Timing:
    """The first pass over 256 MiB that the host has written and then prefetched to the GPU."""
    import cupy as cp

    x, _ = rewritten_array(is_managed=True)
    float(cp.add(x, 1, out=x)[::4096].sum())
    on_host(x)[:] = 7
    cp.cuda.runtime.memPrefetchAsync(x.data.ptr, x.nbytes, 0, 0)
    cp.cuda.runtime.deviceSynchronize()
    return timed(lambda: float(cp.add(x, 1, out=x)[::4096].sum()))
