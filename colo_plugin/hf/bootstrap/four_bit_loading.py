"""Leaves a 4-bit model's weights in their files too, so that no rank holds the whole model while it loads.

It is imported only once bitsandbytes is, which is optional.
"""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import bitsandbytes as bnb
import torch
from torch.utils._pytree import tree_leaves

from colo_plugin.params.public import exchange
from colo_plugin.tensor.deferred import Deferred, realize
from colo_plugin.tensor.on_disk import NEEDS_NO_VALUES, OnDisk
from colo_plugin.tensor.operations import operation_name

_OWN = ("source", "file", "quantize", "unquantized_dtype")


class Params4bit(Deferred, bnb.nn.Params4bit):
    """A weight that is yet to be read and quantized. It turns into an ordinary one when its values are needed.

    peft knows a 4-bit weight by the name of its class.
    """

    file: OnDisk
    quantize: Callable[[torch.device], Any]  # gives the ordinary one; if it has to be quantized, on that device

    @classmethod
    def postpone(cls, file: OnDisk, like: Any, quantize: Callable[[torch.device], Any]) -> Params4bit:
        """`like` is an ordinary one on the meta device, quantized or not."""
        num_bytes = like.nbytes if like.bnb_quantized else (like.numel() + 1) // 2
        shape = (num_bytes // like.quant_storage.itemsize, 1)
        weight = cls(shape, like.quant_storage, file.device, lambda: _on_host(quantize).data)
        vars(weight).update(vars(like), file=file, quantize=quantize, unquantized_dtype=file.dtype, bnb_quantized=True)
        if like.module is not None:  # evaluation on the host would repack the weight, and round its scales for good
            like.module.support_avx512bf16_for_cpu = False
        return weight

    def load(self) -> None:
        loaded = _on_host(self.quantize)
        vars(loaded).update({key: value for key, value in vars(self).items() if key not in _OWN and value is not None})
        exchange(self, loaded)

    @property
    def quant_state(self) -> Any:
        """The codes are dropped again, since peft takes a whole `state_dict` only to read its keys."""
        if vars(self)["quant_state"] is None:
            vars(self)["quant_state"] = _on_host(self.quantize).quant_state
        return vars(self)["quant_state"]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        sample = torch.empty(0, dtype=self.dtype, device=self.device)
        if sample.to(*args, **kwargs) is sample:
            return self
        self.load()
        return self.to(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = type(self)(self.shape, self.dtype, self.device, self.source)
        vars(twin).update(vars(self), quant_state=copy.deepcopy(vars(self)["quant_state"]))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        attribute = func.__self__.__name__ if func.__name__ == "__set__" else None  # type: ignore[attr-defined]
        if attribute == "data" and args[1] is args[0]:  # as `model.to` does, if nothing changes
            return None
        if name == "detach":
            return Deferred(args[0].shape, args[0].dtype, args[0].device, args[0].source)
        if name not in NEEDS_NO_VALUES and attribute != "requires_grad":
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, cls):
                    tensor.load()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _on_host(quantize: Callable[[torch.device], Any]) -> Any:
    """It is quantized on a GPU if there is one, as without the plugin."""
    if not torch.cuda.is_available():
        return quantize(torch.device("cpu"))
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    return quantize(torch.device("cuda", index)).to("cpu")


def _on_meta(file: OnDisk) -> torch.Tensor:
    return torch.empty(file.shape, dtype=file.dtype, device="meta")


@functools.cache
def patch() -> None:
    """The ways in which transformers makes a quantized weight. They change only for a tensor that is in its file."""
    kind: Any = bnb.nn.Params4bit
    new, from_prequantized = kind.__new__, kind.from_prequantized.__func__

    def quantize_later(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(data, OnDisk):
            return new(cls, data, *args, **kwargs)

        def quantize(device: torch.device) -> Any:
            return new(cls, realize(data), *args, **kwargs | {"module": None}).to(device)

        return Params4bit.postpone(data, new(cls, _on_meta(data), *args, **kwargs), quantize)

    def read_later(cls: type, data: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(data, OnDisk):
            return from_prequantized(cls, data, *args, **kwargs)
        # Only the scales are read now.
        options = vars(from_prequantized(cls, torch.empty(0, dtype=data.dtype), *args, **kwargs))

        def read(device: torch.device) -> Any:
            return new(cls, realize(data).clone(), **options)

        return Params4bit.postpone(data, new(cls, _on_meta(data), **options), read)

    def read_now(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        """An 8-bit model cannot be sharded, but a script may load one beside its own, such as a judge."""
        return new_8bit(cls, realize(data).clone() if isinstance(data, OnDisk) else data, *args, **kwargs)

    new_8bit = bnb.nn.Int8Params.__new__
    bnb.nn.Int8Params.__new__ = staticmethod(read_now)  # type: ignore[method-assign]
    kind.__new__ = staticmethod(quantize_later)
    kind.from_prequantized = classmethod(read_later)
