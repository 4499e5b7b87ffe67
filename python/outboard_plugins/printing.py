"""Printing a tensor reads it a number at a time. This fetches what is shown at once, and has PyTorch print that."""

import functools
from typing import Any

import torch
from torch import _tensor_str

from . import step_aside

# Those that the CPU formats as a GPU does.
DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32),
    *(torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32),
    *(torch.float64, torch.complex64, torch.complex128),
}


def is_remote(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def fetch_shown(tensor: Any) -> Any:
    """A tensor on the CPU that prints as this one does."""
    edge, threshold = _tensor_str.PRINT_OPTS.edgeitems, _tensor_str.PRINT_OPTS.threshold
    abridged = [dim for dim, size in enumerate(tensor.shape) if size > 2 * edge]
    if tensor.numel() <= threshold or not abridged:
        return tensor.cpu()
    if edge <= 0:  # No value is shown.
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)

    # One view has all the corners: each abridged dimension becomes a choice of end, and a place there.
    sizes, strides = [], []
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        sizes += [2, edge] if dim in abridged else [size]
        strides += [(size - edge) * stride, stride] if dim in abridged else [stride]
    shown = tensor.as_strided(sizes, strides).cpu().reshape([min(size, 2 * edge) for size in tensor.shape])

    # PyTorch must abridge the copy too. So it gets filler where the dots go, enough to pass the threshold.
    for dim in abridged:
        count = 1 if dim != abridged[-1] else int(threshold * 2 * edge // shown.numel()) + 1
        filler = shown.new_empty([count if each == dim else size for each, size in enumerate(shown.shape)])
        shown = torch.cat([shown.narrow(dim, 0, edge), filler, shown.narrow(dim, edge, edge)], dim)
    return shown


def install() -> None:
    format_values = _tensor_str._tensor_str

    @functools.wraps(format_values)
    def fetch_and_format(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_remote(tensor) or tensor.numel() == 0:
            pass
        elif type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            step_aside(f"printing a {type(tensor).__name__}", "it does not know that class")
        elif tensor.dtype not in DTYPES or any(getattr(tensor, "names", ())):
            step_aside("printing some tensors", "it does not know their dtype, or their dimensions have names")
        else:
            tensor = fetch_shown(tensor)
        return format_values(tensor, *args, **kwargs)

    _tensor_str._tensor_str = fetch_and_format
