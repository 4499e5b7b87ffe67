"""Use a GPU in another machine, and the store of tensors beside it."""

from ._calls import Future, Pin, Rows, TensorInfo, Tensors, Update, Usage
from ._connect import ConnectError, connect
from ._errors import (
    ClosedError,
    DeniedError,
    DiskError,
    FullError,
    InvalidError,
    LostWritesWarning,
    MismatchError,
    NotFoundError,
    OutOfRangeError,
    StoreError,
    TimedOutError,
    TrainerError,
    UnreachableError,
    UnsavedError,
)
from ._store import Store

__all__ = [
    "ClosedError",
    "ConnectError",
    "DeniedError",
    "DiskError",
    "FullError",
    "Future",
    "InvalidError",
    "LostWritesWarning",
    "MismatchError",
    "NotFoundError",
    "OutOfRangeError",
    "Pin",
    "Rows",
    "Store",
    "StoreError",
    "TensorInfo",
    "Tensors",
    "TimedOutError",
    "TrainerError",
    "UnreachableError",
    "UnsavedError",
    "Update",
    "Usage",
    "connect",
]
