"""An attention mask whose values the host knows.

Models ask at each step whether their mask is all ones, to choose a kernel. The mask only ever grows by ones, so a copy
on the CPU can follow it and give the answers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch

READS = {"__bool__", "__contains__", "item", "tolist"}
FOLLOWED = {
    *("cat", "new_ones", "to", "bool", "long", "clone", "contiguous", "view", "reshape", "expand", "unsqueeze"),
    *("__getitem__", "sum", "all", "any", "__invert__", "__eq__", "eq", "__ne__", "ne"),
}
WRITING_OPERATORS = {"__setitem__", "__set__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
}


@dataclasses.dataclass
class Family:
    """A mask, and all that was derived from it."""

    may_have_changed: bool = False


def _tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _on_cpu(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_cpu, value))
    return value.copy if isinstance(value, KnownMask) else value


class KnownMask(torch.Tensor):  # type: ignore[misc]
    """Each operation runs on the GPU as ever. One that the copy does not follow gives a plain tensor."""

    copy: Any
    family: Family

    @staticmethod
    def of(tensor: Any, copy: Any, family: Family | None = None) -> KnownMask:
        mask: KnownMask = tensor.as_subclass(KnownMask)
        mask.copy, mask.family = copy, family or Family()
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = list(_tensors_in([*args, *kwargs.values()]))
        masks = [tensor for tensor in tensors if isinstance(tensor, KnownMask)]
        is_known = 0 < len(masks) == len(tensors) and "out" not in kwargs
        is_known = is_known and all(mask.family is masks[0].family for mask in masks)
        is_known = is_known and not masks[0].family.may_have_changed
        if is_known and name in READS and not kwargs:
            return func(*_on_cpu(args))

        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if is_known and name in FOLLOWED and type(result) is torch.Tensor and not result.is_floating_point():
                if name == "to":
                    return KnownMask.of(result, masks[0].copy.to(result.dtype), masks[0].family)
                on_cpu = {key: "cpu" if key == "device" else _on_cpu(value) for key, value in kwargs.items()}
                return KnownMask.of(result, func(*_on_cpu(args), **on_cpu), masks[0].family)
            # Through a plain view, the values could change unseen.
            plain = [tensor for tensor in _tensors_in([result]) if not isinstance(tensor, KnownMask)]
            writes = "out" in kwargs or name in WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
            for mask in masks:
                if writes or any(torch._C._is_alias_of(mask, tensor) for tensor in plain):
                    mask.family.may_have_changed = True
        return result
