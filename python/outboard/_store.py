"""The store's handle. docs/reference/store-api.md is the manual."""

from __future__ import annotations

import collections
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _native
from ._arrays import ADOPTERS, Array, Kind, lend_ids, lender_for
from ._calls import (
    ASYNCHRONOUS,
    BARRIER,
    BLOCKING,
    GET,
    IN_ROUND,
    PREFETCH,
    PUT,
    SEND,
    SNAPSHOT,
    SYNC,
    WAIT,
    Future,
    Pin,
    Result,
    Rows,
    TensorInfo,
    Tensors,
    Update,
    Usage,
    capsule_of,
    lend_all,
    milliseconds,
)
from ._errors import LostWritesWarning, NotFoundError, TimedOutError

if TYPE_CHECKING:
    from ._native import Described, Outcome

Batch = Mapping[str, Array | Rows]
WAIT_SLICE_SECONDS = 1
ACCESS = {"none": 0, "read": 1, "write": 2}


def _version_of(outcome: Outcome) -> int:
    return outcome[0]


def _to_info(described: Described) -> TensorInfo:
    name, dtype, form, nbytes, version = described
    return TensorInfo(name, dtype, form[3], nbytes, version)


def _close(handle: object, pending: collections.deque[Future[Any]], owner: int) -> None:
    if os.getpid() != owner:
        return
    try:
        for future in pending.copy():
            future._settle(None)
    finally:
        _native.shut_down(handle)
        pending.clear()


class Store:
    """A connection to one space of a store. Any thread may use it; calls take effect in the order they were made.

    `servers` is an address or several; the default is OUTBOARD_STORE, or else the server of `outboard run`. The key is
    found as `outboard run` finds it. `owner` names the key that has shared `space`. It dials for `timeout` seconds.
    `arrays` says what kind of array a get makes. Calls that write return the version that they made.
    """

    def __init__(
        self,
        servers: str | Sequence[str] | None = None,
        *,
        key: str | None = None,
        key_file: str | os.PathLike[str] | None = None,
        space: str | None = None,
        owner: str | None = None,
        timeout: float | None = 0,
        arrays: Kind = "numpy",
    ) -> None:
        if arrays not in ADOPTERS:
            raise ValueError(f"arrays is {arrays!r}; use one of {', '.join(ADOPTERS)}")
        self._adopt = ADOPTERS[arrays]
        joined = servers if servers is None or isinstance(servers, str) else ",".join(servers)
        path = None if key_file is None else os.path.expanduser(key_file)
        self._handle = _native.open(joined, key, path, space, owner, milliseconds(timeout))
        self._pending: collections.deque[Future[Any]] = collections.deque()
        self._close = weakref.finalize(self, _close, self._handle, self._pending, os.getpid())
        if self.loss is not None:
            warnings.warn(self.loss, LostWritesWarning, stacklevel=2)

    @property
    def loss(self) -> str | None:
        """None, unless the space had lost acknowledged writes in a crash when it was opened: then what happened."""
        return _native.loss(self._handle)

    def close(self) -> None:
        """Waits for the asynchronous calls, then disconnects."""
        self._close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watch(self, call: object, convert: Callable[[Outcome], Result]) -> Future[Result]:
        """Holds each call until it is done, so that a caller may drop its future."""
        future = Future(call, convert)
        self._pending.append(future)
        while self._pending:
            try:
                oldest = self._pending.popleft()
            except IndexError:  # another thread was quicker
                break
            if not oldest.done():
                self._pending.appendleft(oldest)
                break
        return future

    # Writing

    @overload
    def put(self, name: str, value: Array | Rows, /) -> int: ...
    @overload
    def put(self, tensors: Batch, /) -> int: ...
    def put(self, first: str | Batch, value: Array = None, /) -> int:
        """Creates or replaces one tensor, or a whole state dict as one version. `Rows` replace only those rows."""
        items, stream = lend_all({first: value} if isinstance(first, str) else first, PUT)
        return _version_of(_native.call(self._handle, PUT, items, BLOCKING, stream, None, ()))

    def put_async(self, tensors: Batch, /) -> Future[int]:
        items, stream = lend_all(tensors, PUT)
        return self._watch(_native.call(self._handle, PUT, items, ASYNCHRONOUS, stream, None, ()), _version_of)

    def _send(self, tensors: Batch, update: Update, flags: int) -> Any:
        items, stream = lend_all(tensors, SEND)
        details = (update.rule, update.learning_rate, update.epsilon, update.scale)
        return _native.call(self._handle, SEND, items, flags, stream, None, details)

    def send(self, tensors: Batch, update: Update, *, in_round: bool = False) -> int:
        """Updates tensors, whole or by `Rows`: now, or with `in_round` at this round's `barrier`."""
        return _version_of(self._send(tensors, update, BLOCKING | IN_ROUND * in_round))

    def send_async(self, tensors: Batch, update: Update, *, in_round: bool = False) -> Future[int]:
        return self._watch(self._send(tensors, update, ASYNCHRONOUS | IN_ROUND * in_round), _version_of)

    def remove(self, *names: str) -> int:
        return _native.remove(self._handle, names)

    # Reading

    def _read(self, verb: int, name: str, ids: object, out: Array, pin: Pin | None, flags: int) -> Any:
        lent, stream = (None, 0) if out is None else lender_for(out.__class__)(out, True)
        return _native.call(self._handle, verb, ((name, lent, ids),), flags, stream or 0, pin and capsule_of(pin), ())

    def _one_array(self, out: Array) -> Callable[[Outcome], Array]:
        adopt = self._adopt
        return lambda outcome: adopt(outcome[1][0]) if out is None else out

    def get(self, name: str, *, out: Array = None, pin: Pin | None = None) -> Array:
        """One tensor: in a new array in host memory, or in `out`, which must have its shape and type."""
        allocated = self._read(GET, name, None, out, pin, BLOCKING)[1]
        return self._adopt(allocated[0]) if out is None else out

    def get_async(self, name: str, *, out: Array = None, pin: Pin | None = None) -> Future[Array]:
        return self._watch(self._read(GET, name, None, out, pin, ASYNCHRONOUS), self._one_array(out))

    def prefetch(self, name: str, ids: Array, *, out: Array = None, pin: Pin | None = None) -> Array:
        """What `get(name)[ids]` would be, moving only those rows."""
        allocated = self._read(PREFETCH, name, lend_ids(ids), out, pin, BLOCKING)[1]
        return self._adopt(allocated[0]) if out is None else out

    def prefetch_async(self, name: str, ids: Array, *, out: Array = None, pin: Pin | None = None) -> Future[Array]:
        return self._watch(self._read(PREFETCH, name, lend_ids(ids), out, pin, ASYNCHRONOUS), self._one_array(out))

    def get_many(self, names: Iterable[str] | None = None, *, pin: Pin | None = None) -> Tensors:
        """These tensors, or all of them, from one version, in new arrays."""
        if isinstance(names, str):
            raise TypeError("get_many takes several names; use get for one")
        if names is None:
            pin = pin or self.pin()
            names = (info.name for info in self.list(pin=pin))
        items = tuple((name, None, None) for name in names)
        version, allocated = _native.call(self._handle, GET, items, BLOCKING, 0, capsule_of(pin), ())
        tensors = Tensors((item[0], self._adopt(each)) for item, each in zip(items, allocated, strict=True))
        tensors.version = version
        return tensors

    def _get_into(self, tensors: Batch, pin: Pin | None, flags: int) -> Any:
        items, stream = lend_all(tensors, GET)
        verbs = {GET if ids is None else PREFETCH for _, _, ids in items} or {GET}
        if len(verbs) > 1:
            raise ValueError("one call reads whole tensors or Rows, not both; make two, with one pin")
        return _native.call(self._handle, verbs.pop(), items, flags, stream, capsule_of(pin), ())

    def get_into(self, tensors: Batch, *, pin: Pin | None = None) -> int:
        """Fills the caller's arrays, such as a model's `state_dict()`, from one version, and returns that."""
        return _version_of(self._get_into(tensors, pin, BLOCKING))

    def get_into_async(self, tensors: Batch, *, pin: Pin | None = None) -> Future[int]:
        return self._watch(self._get_into(tensors, pin, ASYNCHRONOUS), _version_of)

    def describe(self, name: str, *, pin: Pin | None = None) -> TensorInfo:
        return _to_info(_native.describe(self._handle, name, capsule_of(pin)))

    def list(self, prefix: str = "", *, pin: Pin | None = None) -> Sequence[TensorInfo]:
        """The tensors whose names start with `prefix`, sorted by name."""
        return [_to_info(each) for each in _native.describe_all(self._handle, prefix, capsule_of(pin))]

    def __contains__(self, name: str) -> bool:
        try:
            self.describe(name)
        except NotFoundError:
            return False
        return True

    # Versions

    def pin(self) -> Pin:
        """Keeps the newest version readable."""
        return Pin(*_native.pin(self._handle))

    def wait(self, after: int, timeout: float | None = None) -> int:
        """Waits for a version later than `after`, and returns the newest."""
        if after < 0:
            raise ValueError("versions start at 0")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:  # in slices, so that one which Ctrl-C leaves behind soon ends
            left = deadline - time.monotonic()
            details = (milliseconds(min(left, WAIT_SLICE_SECONDS)), after)
            future = self._watch(_native.call(self._handle, WAIT, (), ASYNCHRONOUS, 0, None, details), _version_of)
            future._is_seen = True
            try:
                return future.result()
            except TimedOutError:
                if left <= WAIT_SLICE_SECONDS:
                    raise TimedOutError(f"no version after {after} came in {timeout} s") from None

    def sync(self) -> int:
        """Returns the newest version once it is safe on the server's disk."""
        return _version_of(_native.call(self._handle, SYNC, (), BLOCKING, 0, None, ()))

    def snapshot(self) -> int:
        """The same, but as one safetensors file. Later handles are no longer told of a loss."""
        return _version_of(_native.call(self._handle, SNAPSHOT, (), BLOCKING, 0, None, ()))

    # Synchronous training

    def join(self, trainers: int | Sequence[str], own: int) -> None:
        """Makes this handle trainer number `own` of so many, or of those with these names."""
        names = [f"trainer {index}" for index in range(trainers)] if isinstance(trainers, int) else trainers
        _native.join(self._handle, tuple(names), own)

    def barrier(self, timeout: float | None = 600) -> int:
        """Waits for every trainer, and for what they sent `in_round` to be applied."""
        return _version_of(_native.call(self._handle, BARRIER, (), BLOCKING, 0, None, (milliseconds(timeout), 0)))

    # The space

    def share(self, key_name: str, access: Literal["none", "read", "write"]) -> None:
        """Sets what the key of that name, or with "*" every key, may do in this space."""
        if access not in ACCESS:
            raise ValueError(f"access is {access!r}; use one of {', '.join(ACCESS)}")
        _native.share(self._handle, key_name, ACCESS[access])

    def usage(self) -> Usage:
        return Usage(*_native.measure(self._handle))
