"""An exception for each `ob_store_result` that a caller might handle."""


class StoreError(Exception):
    """A call on the store failed. docs/reference/store-api.md says when a write may have been applied all the same."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # a KeyError would add quotes


class TimedOutError(StoreError, TimeoutError):
    pass


class ClosedError(StoreError, ConnectionError):
    """The connection has ended for good. A write that was under way may or may not have been applied."""


class UnreachableError(StoreError, ConnectionError):
    pass


class DeniedError(StoreError, PermissionError):
    """The server refused the key, or the space is not shared with it."""


class InvalidError(StoreError, ValueError):
    """A bad argument, or one past a limit."""


class NotFoundError(StoreError, KeyError):
    pass


class MismatchError(StoreError, ValueError):
    """A wrong shape or type."""


class OutOfRangeError(StoreError, IndexError):
    """A row that the tensor does not have."""


class FullError(StoreError):
    """Over the key's limit, the store's, or the server's memory."""


class DiskError(StoreError):
    """The space could not be saved or loaded."""


class UnsavedError(StoreError):
    """The write was applied, but the server could not save it, and goes on trying."""


class LostWritesWarning(RuntimeWarning):
    """The space that was opened has lost acknowledged writes in a crash."""


class TrainerError(StoreError):
    """A trainer died or was late, so the round was dropped."""


_BY_RESULT: dict[int, type[StoreError]] = {
    2: TimedOutError,
    3: ClosedError,
    4: UnreachableError,
    5: DeniedError,
    6: InvalidError,
    16: NotFoundError,
    17: MismatchError,
    18: OutOfRangeError,
    19: FullError,
    20: DiskError,
    21: DeniedError,
    22: TrainerError,
    26: UnsavedError,
}


def from_result(result: int, message: str) -> StoreError:
    return _BY_RESULT.get(result, StoreError)(message)
