"""Reading a tensor without waiting for it."""

import functools
import time
from typing import Any

import torch


def is_remote(device: Any) -> bool:
    return bool(torch.device(device).type == "cuda")


def generator_of(device: Any) -> Any:
    return torch.cuda.default_generators[device.index]


@functools.cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


class LateRead:
    """`value` is the tensor's copy on the CPU, once `has_arrived`.

    The copy has a stream of its own, because a synchronize of the program's stream would have to wait for it there.
    """

    def __init__(self, tensor: Any) -> None:
        side = _side_stream(tensor.device)
        side.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(side):
            self.value = tensor.to("cpu", non_blocking=True)
        self._event = side.record_event()
        self._source = tensor  # which the allocator would otherwise use again
        self.started = time.monotonic()

    def has_arrived(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        """Takes a whole round trip from now, if it has not arrived."""
        self._event.synchronize()
