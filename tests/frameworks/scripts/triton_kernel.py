"""Triton compiles at run time, and launches through the driver from a C module of its own."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_rows(source, sums, factor, width: tl.constexpr):
    row = tl.program_id(0)
    values = tl.load(source + row * width + tl.arange(0, width))
    tl.store(sums + row, tl.sum(values * factor))


source = torch.arange(8 * 128, dtype=torch.int32).reshape(8, 128)
sums = torch.empty(8, dtype=torch.int32, device="cuda")
for factor in (3, 5, 7):
    scale_rows[(8,)](source.cuda(), sums, factor, width=128)
    assert sums.tolist() == (source.sum(1) * factor).tolist()
    print(sums.tolist())
