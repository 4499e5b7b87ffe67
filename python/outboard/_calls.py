"""What calls on the store take and give."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from . import _native
from ._arrays import Array, lend_ids, lender_for
from ._errors import TimedOutError

if TYPE_CHECKING:
    from ._native import Outcome

PUT, GET, PREFETCH, SEND, WAIT, BARRIER, SNAPSHOT, SYNC = range(8)
ASYNCHRONOUS, IN_ROUND, BLOCKING = 1, 2, 1 << 16
Items = tuple[tuple[str, object, object], ...]
Result = TypeVar("Result")


class Rows(NamedTuple):
    """Some rows of a table: `values[i]` is row `ids[i]`. Ids may repeat."""

    ids: Array
    values: Array


@dataclass(frozen=True)
class Update:
    """How `send` changes a tensor w. Below, g is `scale` times what was sent."""

    rule: int
    learning_rate: float = 0
    epsilon: float = 0
    scale: float = 1

    def __post_init__(self) -> None:
        if self.scale == 0 or (self.rule == 3 and self.epsilon == 0):  # to the library, 0 means the default
            raise ValueError("scale and epsilon cannot be 0")

    @classmethod
    def assign(cls) -> Update:
        """w = what was sent"""
        return cls(0)

    @classmethod
    def add(cls, scale: float = 1) -> Update:
        """w += g"""
        return cls(1, scale=scale)

    @classmethod
    def sgd(cls, learning_rate: float, scale: float = 1) -> Update:
        """w -= learning_rate * g"""
        return cls(2, learning_rate, scale=scale)

    @classmethod
    def adagrad(cls, learning_rate: float, epsilon: float = 1e-10, scale: float = 1) -> Update:
        """s += g * g; w -= learning_rate * g / (sqrt(s) + epsilon)"""
        return cls(3, learning_rate, epsilon, scale)


class TensorInfo(NamedTuple):
    name: str
    dtype: str  # "float32", "bfloat16", "float8_e4m3fn"
    shape: tuple[int, ...]
    nbytes: int
    version: int  # that last changed it


class Usage(NamedTuple):
    version: int
    tensors: int
    nbytes: int  # with optimiser state, pinned versions and open batches
    limit: int  # on all spaces of this one's key together


class Tensors(dict[str, Array]):
    """Tensors by name, all from one version."""

    version: int


class Pin:
    """Keeps one version readable until `release`, or the end of a `with` block."""

    def __init__(self, capsule: object, version: int) -> None:
        self._capsule, self.version = capsule, version

    def release(self) -> None:
        self._capsule = None  # calls that are still reading hold it until they end

    def __enter__(self) -> Pin:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def capsule_of(pin: Pin | None) -> object:
    if pin is None:
        return None
    if (capsule := pin._capsule) is None:
        raise ValueError("the pin has been released")
    return capsule


def milliseconds(seconds: float | None) -> int:
    return -1 if seconds is None or seconds * 1000 >= 2**31 - 1 else max(0, math.ceil(seconds * 1000))


class Future(Generic[Result]):
    """A call that is under way. Leave its arrays alone until it is done."""

    def __init__(self, call: object, convert: Callable[[Outcome], Result]) -> None:
        self._call, self._convert = call, convert
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._is_seen = False

    def _settle(self, timeout: float | None) -> bool:
        limit = milliseconds(timeout)
        if not self._lock.acquire(timeout=limit / 1000 if limit >= 0 else -1):
            return self._call is None
        try:
            if self._call is not None and _native.poll(self._call, limit):
                call, self._call = self._call, None
                try:
                    self._value = self._convert(_native.finish(call))
                except Exception as error:
                    self._error = error.with_traceback(None)
            return self._call is None
        finally:
            self._lock.release()

    def done(self) -> bool:
        return self._settle(0)

    def result(self, timeout: float | None = None) -> Result:
        """Waits, then returns or raises what the blocking call would have. After a timeout the call goes on."""
        if not self._settle(timeout):
            raise TimedOutError(f"the call has not ended after {timeout} s")
        self._is_seen = True
        if self._error is not None:
            raise self._error
        return self._value

    def __del__(self) -> None:
        if self._error is not None and not self._is_seen:
            warnings.warn(f"an asynchronous call on the store failed: {self._error}", RuntimeWarning, stacklevel=1)


def _rows_of_sparse(tensor: Any) -> Rows:
    if tensor.sparse_dim() != 1:
        raise ValueError("a sparse tensor must be sparse in its first dimension alone, as an embedding's gradient is")
    return Rows(tensor._indices()[0], tensor._values())


def lend_all(tensors: Mapping[str, Array | Rows], verb: int) -> tuple[Items, int]:
    """The items for the extension, and the one CUDA stream that they share."""
    items, streams = [], set()
    for name, value in tensors.items():
        if verb == SEND and getattr(value, "is_sparse", False):
            value = _rows_of_sparse(value)
        ids, array = (lend_ids(value.ids), value.values) if isinstance(value, Rows) else (None, value)
        lent, stream = lender_for(array.__class__)(array, verb == GET)
        items.append((name, lent, ids))
        if stream is not None:
            streams.add(stream)
    if len(streams) > 1:
        raise ValueError("the CUDA tensors of one call must have the same current stream")
    return tuple(items), streams.pop() if streams else 0
