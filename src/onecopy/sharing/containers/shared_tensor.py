"""A read-only tensor in shared memory.

1. Indexing for a sample copies: `multiprocessing` would move the whole storage behind a view to /dev/shm.
2. Any other view is a `SharedTensor` again, and any other result a plain tensor.
3. The mapping is private, so a write that gets past the checks changes this process alone.
"""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from onecopy.memory.stores.blob import Blob, Shared
from onecopy.sharing.containers.callers import wants_copy
from onecopy.sharing.containers.read_only import refusal, refuse
from onecopy.sharing.containers.shared_array import open_array
from onecopy.system.torch_internals import as_plain_tensors

_WRITERS = ("__setitem__", "__set__")
# These change a tensor's description, and none of its memory.
_HARMLESS = ("requires_grad", "requires_grad_", "squeeze_", "unsqueeze_", "transpose_", "t_")
_MOST_OF_A_SAMPLE_BYTES = 16 << 20


def compact(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...] | None]:
    """Return what to store for a tensor, and its strides unless they are C's. See `shared_array.compact`."""
    plain = tensor._plain_() if isinstance(tensor, SharedTensor) else tensor.detach()
    span = _span(plain.shape, plain.stride())
    return (plain.as_strided((span,), (1,)), plain.stride()) if 0 < span < plain.numel() else (plain, None)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def open_tensor(
    blob: Blob, offset: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
) -> SharedTensor:
    kind = getattr(torch, dtype)
    strides = strides or torch.empty(shape, device="meta").stride()
    if 0 in shape:
        return _adopt(torch.empty(shape, dtype=kind, device="cpu"), blob)
    # From the mapping itself, since torch warns of a read-only array.
    data = np.asarray(blob.data.base)[offset : offset + _span(shape, strides) * kind.itemsize]
    return _adopt(torch.from_numpy(data).view(kind).as_strided(shape, strides), blob)


class SharedTensor(torch.Tensor, Shared):
    _blob: Blob

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").partition(".")[0]  # An overload is named like "add_.Tensor".
        writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        if getattr(function.__self__ if name == "__set__" else function, "__name__", "") in _HARMLESS:
            writes = False
        # torch.nn.init passes its target by keyword.
        target = args[:1] or list(kwargs.values())[:1]
        if _shared_among([kwargs.get("out"), *(target if writes else ())]):
            refuse("tensor", "tensor.clone()")
        with as_plain_tensors():
            result = function(*args, **kwargs)
            if isinstance(result, torch.Tensor | tuple | list) and name != "tolist":
                for source in _shared_among([*args, *kwargs.values()]):
                    result = _adopt_views(result, source._blob)
            return result

    # Here, since torch turns a TypeError from an operator into NotImplemented, and Python then goes on.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = refusal("tensor", "tensor.clone()")
    __imod__ = __ipow__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __iadd__

    def __getitem__(self, index: Any) -> torch.Tensor:
        with as_plain_tensors():
            result = super().__getitem__(index)
            # By storage, since inference mode does not track which tensors are views.
            is_view = result.untyped_storage().data_ptr() == self.untyped_storage().data_ptr()
            if not is_view:
                return result
            # Most of a large tensor, such as `x[:, :-1]`, is a step on the way to a sample.
            is_most = result.nbytes > max(self.nbytes // 2, _MOST_OF_A_SAMPLE_BYTES)
            return result.clone() if not is_most and wants_copy() else _adopt(result, self._blob)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain_().numpy(force=force)
        offset = self._blob.offset_of(array.ctypes.data)
        return (
            array
            if offset is None
            else open_array(self._blob, offset, array.dtype, array.shape, array.strides)
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return (np.array if copy else np.asarray)(self.numpy(), dtype)

    def share_memory_(self) -> SharedTensor:
        return self

    def is_shared(self) -> bool:
        return True

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self._plain_())

    def __format__(self, specification: str) -> str:
        return format(self._plain_(), specification)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        stored, strides = compact(self)
        return stored.clone().as_strided(self.shape, strides) if strides else stored.clone()

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def _plain_(self) -> torch.Tensor:
        with as_plain_tensors():
            return self.detach()


def _adopt(tensor: torch.Tensor, blob: Blob) -> SharedTensor:
    shared = tensor.as_subclass(SharedTensor)
    shared._blob = blob
    return shared


def _shared_among(values: Any) -> list[SharedTensor]:
    flat = [item for value in values for item in (value if type(value) in (tuple, list) else (value,))]
    return [item for item in flat if isinstance(item, SharedTensor)]


def _adopt_views(result: Any, blob: Blob) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_adopt_views(item, blob) for item in result)
    is_dense = type(result) is torch.Tensor and result.layout == torch.strided and result.is_cpu
    return _adopt(result, blob) if is_dense and blob.offset_of(result.data_ptr()) is not None else result


def _send(tensor: SharedTensor) -> Any:
    offset = tensor._blob.offset_of(tensor.data_ptr())
    if offset is None or tensor.is_conj() or tensor.is_neg():
        return tensor.__reduce_ex__(4)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return open_tensor, (tensor._blob, offset, dtype, tuple(tensor.shape), tensor.stride())


ForkingPickler.register(SharedTensor, _send)
