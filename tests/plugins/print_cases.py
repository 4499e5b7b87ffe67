"""Tensors to print. As a program, it prints them from the GPU, and on stderr the most round trips that one took."""

import ctypes
import sys

import torch


def tensors(device):
    def random(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(device)

    yield from (random(*shape) for shape in [(), (5,), (0, 3), (1000,), (1001,), (40, 40), (6, 200), (7, 2, 9, 11)])
    yield from (random(40, 40).to(dtype) for dtype in [torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.bool])
    yield (random(50, 50) * 1000).long()
    yield (random(50, 50) * 1e6).t()[1:, ::2]
    yield random(2000).round()
    yield random(2000).log()
    yield random(1).expand(100_000, 100_000)
    yield torch.complex(random(40, 40), random(40, 40)).conj()
    yield torch.complex(random(40, 40), random(40, 40)).conj().imag
    yield torch.nn.Parameter(random(40, 40))
    yield random(40, 40).requires_grad_() * 2


OPTIONS = [{}, {"edgeitems": 1, "threshold": 0}, {"edgeitems": 4, "threshold": 100, "precision": 2}, {"edgeitems": 0}]


def print_all(device, show=repr):
    lines = []
    for options in OPTIONS:
        torch.set_printoptions(profile="default")
        torch.set_printoptions(**options)
        lines += [show(tensor) for tensor in tensors(device)]
    torch.set_printoptions(profile="default")
    return [*lines, repr(torch.eye(50).to_sparse().to(device))]


def round_trips():
    counters = (ctypes.c_uint64 * 16)()
    getattr(ctypes.CDLL("libcuda.so.1"), "outboard_read_counters", lambda _: None)(counters)
    return counters[1]


if __name__ == "__main__":
    print(*print_all("cuda"), sep="\n")
    costs = []
    for tensor in tensors("cuda"):
        before = round_trips()
        repr(tensor)
        costs.append(round_trips() - before)
    print(f"round trips of printing: {max(costs)} {costs}", file=sys.stderr)
