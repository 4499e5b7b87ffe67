"""Arrays of NumPy, PyTorch, JAX and other DLPack producers, to and from the extension. None is imported until used."""

from __future__ import annotations

import array
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from . import _native

if TYPE_CHECKING:
    from ._native import Allocated

Array = Any
Kind = Literal["numpy", "torch", "jax"]
Lent = tuple[object, int | None]  # what the extension reads; for CUDA memory, the stream to copy it in
INT, CPU, CUDA_DEVICES = 0, 1, (2, 13)
LEGACY_DEFAULT_STREAM = 1


@functools.cache
def _dlpack_types() -> dict[str, tuple[int, int]]:
    """Those that NumPy can hold, some by way of ml_dtypes. It gives a whole byte to each of the narrower ones."""
    widths = {0: (8, 16, 32, 64), 1: (8, 16, 32, 64), 2: (16, 32, 64), 4: (16,), 5: (64, 128)}
    return {_native.type_name(code, bits, 1): (code, bits) for code in range(15) for bits in widths.get(code, (8,))}


def _refuse_copy(why: str) -> ValueError:
    return ValueError(f"cannot write into an array that is {why}")


def _lend_numpy(value: Array, writes: bool) -> Lent:
    flags = value.flags
    if writes and not flags.writeable:
        raise _refuse_copy("read-only")
    if not flags.c_contiguous or not value.dtype.isnative:
        if writes:
            raise _refuse_copy("not contiguous, or not in this machine's byte order")
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    try:
        return value.__dlpack__(), None
    except (BufferError, TypeError, AttributeError):  # read-only, a type of ml_dtypes, or an old NumPy
        if value.dtype.name not in _dlpack_types():
            raise TypeError(f"the store cannot hold NumPy's {value.dtype}") from None
        return (value, value.ctypes.data, *_dlpack_types()[value.dtype.name], value.shape), None


def _lend_torch(value: Array, writes: bool) -> Lent:
    torch = sys.modules["torch"]
    if value.layout is not torch.strided:
        raise TypeError("only `send` takes a sparse tensor")
    if not value.is_contiguous() or value.is_conj() or value.is_neg():
        if writes:
            raise _refuse_copy("not contiguous")
        value = value.resolve_conj().resolve_neg().contiguous()
    if writes and not value.is_inference():
        torch.autograd.graph.increment_version(value)  # so that autograd notices, as for any change in place
    stream = torch.cuda.current_stream(value.device).cuda_stream if value.is_cuda else None
    return torch.utils.dlpack.to_dlpack(value), stream


def _lend_jax(value: Array, writes: bool) -> Lent:
    if writes:
        raise _refuse_copy("immutable, as JAX's are")
    return _lend_other(value.block_until_ready(), writes)


def _lend_cupy(value: Array, writes: bool) -> Lent:
    cupy = sys.modules["cupy"]
    value = value if writes or value.flags.c_contiguous else cupy.ascontiguousarray(value)
    return value.__dlpack__(stream=-1), cupy.cuda.get_current_stream(value.device.id).ptr


def _lend_other(value: Array, writes: bool) -> Lent:
    if value.__dlpack_device__()[0] in CUDA_DEVICES:
        return value.__dlpack__(stream=LEGACY_DEFAULT_STREAM), 0
    return value.__dlpack__(), None


def _lend_scalar(value: Array, writes: bool) -> Lent:
    if writes:
        raise _refuse_copy("a scalar")
    return _lend_numpy(value[...], writes)


@functools.lru_cache(maxsize=64)
def lender_for(kind: type) -> Callable[[Array, bool], Lent]:
    """The function lends an array's own memory. It copies only one that is to be read and has gaps."""
    for module, name, lender in (
        ("numpy", "ndarray", _lend_numpy),
        ("numpy", "generic", _lend_scalar),
        ("torch", "Tensor", _lend_torch),
        ("cupy", "ndarray", _lend_cupy),
    ):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return lender
    if not hasattr(kind, "__dlpack__"):
        raise TypeError(f"a {kind.__name__} is not an array: it has no __dlpack__")
    return _lend_jax if hasattr(kind, "block_until_ready") else _lend_other


def lend_ids(ids: Array) -> object:
    """As 64-bit integers in host memory."""
    if not hasattr(ids, "dtype"):
        packed = array.array("q", ids)
        return packed, packed.buffer_info()[0], INT, 64, (len(packed),)
    lender = lender_for(ids.__class__)
    if lender is _lend_torch:
        if ids.is_floating_point() or ids.is_complex() or ids.dtype is sys.modules["torch"].bool:
            raise TypeError(f"row ids must be integers, not {ids.dtype}")
        return lender(ids.cpu().long(), False)[0]
    if lender is not _lend_numpy:
        ids = ids.get() if lender is _lend_cupy else _numpy().asarray(ids)
    if ids.dtype.kind not in "iu":
        raise TypeError(f"row ids must be integers, not {ids.dtype}")
    return _lend_numpy(ids.astype("int64", copy=False), False)[0]


@functools.cache
def _numpy() -> Any:
    import numpy

    return numpy


@functools.cache
def _numpy_type(code: int, bits: int, lanes: int) -> Any:
    name = _native.type_name(code, bits, lanes)
    if name in _dlpack_types():
        if not name.startswith(("bfloat", "float8")):
            return _numpy().dtype(name)
        try:
            import ml_dtypes

            return _numpy().dtype(getattr(ml_dtypes, name))
        except (ImportError, AttributeError):
            pass
    raise TypeError(f'NumPy has no {name}; ml_dtypes adds bfloat16 and float8, or open the store with arrays="torch"')


class _Memory:
    """Keeps what the store allocated for as long as an array uses it."""

    __slots__ = ("__array_interface__", "capsule")
    __array_interface__: dict[str, object]

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0


def _to_numpy(allocated: Allocated) -> Array:
    capsule, address, (code, bits, lanes, shape) = allocated
    dtype = _numpy_type(code, bits, lanes)
    memory = _Memory(capsule)
    memory.__array_interface__ = {"version": 3, "data": (address, False), "shape": shape, "typestr": f"V{bits // 8}"}
    return _numpy().asarray(memory).view(dtype)


def _to_torch(allocated: Allocated) -> Array:
    import torch.utils.dlpack

    return torch.utils.dlpack.from_dlpack(_native.pair_fp4(allocated[0]))


def _to_jax(allocated: Allocated) -> Array:
    import jax.dlpack

    name = _native.type_name(*allocated[2][:3])
    if name in ("float64", "int64", "uint64", "complex128") and not jax.config.jax_enable_x64:
        raise TypeError(f"JAX would narrow this {name} tensor; set jax_enable_x64")
    return jax.dlpack.from_dlpack(_Memory(allocated[0]))


ADOPTERS: dict[str, Callable[[Allocated], Array]] = {"numpy": _to_numpy, "torch": _to_torch, "jax": _to_jax}
