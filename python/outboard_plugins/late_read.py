"""Reading a tensor without waiting for it."""

import collections
import ctypes
import functools
import time
from typing import Any

import torch

SMALLEST_BUFFER = 4096


def is_remote(device: Any) -> bool:
    return bool(torch.device(device).type == "cuda")


def generator_of(device: Any) -> Any:
    return torch.cuda.default_generators[device.index]


@functools.cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


# By device and size. PyTorch never gets them back, since it might give one to a kernel. A copy that is still pending in
# a free one does no harm, because the next comes behind it in the same stream.
_free_buffers: dict[tuple[Any, int], list[Any]] = collections.defaultdict(list)


def _new_buffer(size: int) -> Any:
    buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    if note := getattr(ctypes.CDLL("libcuda.so.1"), "outboard_note_copy_only", None):
        note(ctypes.c_void_p(buffer.data_ptr()), ctypes.c_size_t(size))
    return buffer


class LateRead:
    """`value` is the tensor's copy on the CPU, once `has_arrived`, and for as long as this object lives.

    The copy has a stream of its own, because a synchronize of the program's stream would have to wait for it there.
    """

    def __init__(self, tensor: Any) -> None:
        size = max(1 << (tensor.nbytes - 1).bit_length(), SMALLEST_BUFFER)  # PyTorch allocates powers of two.
        self._free = _free_buffers[tensor.device, size]
        try:
            self._buffer = self._free.pop()
        except IndexError:
            with torch.inference_mode(False):  # A later call may be outside that mode.
                self._buffer = _new_buffer(size)
        self.value = self._buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        side = _side_stream(tensor.device)
        side.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(side):
            self.value.copy_(tensor, non_blocking=True)
        self._event = side.record_event()
        self._source = tensor  # which the allocator would otherwise use again
        self.started = time.monotonic()

    def __del__(self) -> None:
        if hasattr(self, "_buffer"):
            self._free.append(self._buffer)

    def has_arrived(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        """Takes a whole round trip from now, if it has not arrived."""
        self._event.synchronize()
