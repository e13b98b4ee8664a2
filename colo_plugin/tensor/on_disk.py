"""A weight that stays in its memory-mapped file until something needs its values."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from colo_plugin.tensor.deferred import Deferred, realize
from colo_plugin.tensor.operations import METADATA, operation_name
from colo_plugin.tensor.source_file import source_file_of

aten = torch.ops.aten
Rows = slice | None  # of dim 0; `None` is the whole, which may have no dims
Make = Callable[[Rows], torch.Tensor]

_NEEDS_MEMORY = {"data_ptr", "register_hook", "register_post_accumulate_grad_hook", "set"}
NEEDS_NO_VALUES = (METADATA | {"grad"}) - _NEEDS_MEMORY
_CASTS = {"to", "float", "double", "half", "bfloat16", "cpu", "cuda"}
# What transformers does between the file and the module: stacking experts, splitting or permuting projections.
_VIEWS = {
    aten.alias, aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute, aten.select, aten.slice,
    aten.squeeze, aten.unsqueeze, aten.split, aten.split_with_sizes, aten.unbind,
}  # fmt: skip
_COPIES = {aten._to_copy, aten.clone, aten.cat, aten.stack}


def _cut(values: torch.Tensor, rows: Rows) -> torch.Tensor:
    return values if rows is None else values[rows]


def _keeps_rows(func: Any, args: Any, ndim: int) -> bool:
    """Whether each row of the result, which has `ndim` dims, comes from the same row of the inputs."""
    packet = func.overloadpacket
    if packet in (aten.cat, aten.stack, aten.transpose):
        return len(args) > 1 and all(dim % ndim for dim in args[1:])
    if packet is aten.permute:
        return args[1][0] % ndim == 0
    return packet in (aten.alias, aten.clone, aten._to_copy)


class _Stored:
    """A tensor in its file."""

    def __init__(self, mapped: torch.Tensor) -> None:
        self.mapped = mapped
        self.file = source_file_of(mapped)
        self.was_viewed = False

    def check(self) -> None:
        if self.file is not None:
            self.file.check()

    def read(self, dtype: torch.dtype, rows: Rows) -> torch.Tensor:
        self.check()  # reading a truncated file would end the process
        values = _cut(self.mapped, rows).to(dtype)
        self.check()
        return values

    def sample(self) -> int:
        self.check()
        return zlib.crc32(self.mapped.reshape(-1)[:1024].view(torch.uint8).numpy().data)


class _Source:
    """The values behind a tensor and its aliases. `make` always gives the same; edits go to `pinned`."""

    def __init__(self, make: Make, origin: _Stored, mapped: torch.Tensor | None = None) -> None:
        self.make = make
        self.origin = origin  # of a merged weight, its first part
        self.mapped = mapped  # the file's own tensor, if at most one cast is pending
        self.pinned: torch.Tensor | None = None
        self.is_lent = False

    def __call__(self, rows: Rows = None) -> torch.Tensor:
        return self.make(rows) if self.pinned is None else _cut(self.pinned, rows)

    def pin(self) -> torch.Tensor:
        if self.pinned is None:
            with torch.inference_mode(False), torch.no_grad():
                values = self.make(None)
                # An edit would show in the copies that are still pending, and a change of the file in the weight.
                is_shared = self.is_lent or values is self.origin.mapped
                self.pinned, self.mapped = values.clone() if is_shared else values, None
        return self.pinned

    def lend(self) -> Make:
        """The present values, whatever is edited later. The borrower must not write to them."""
        self.is_lent = True
        return self.make if self.pinned is None else partial(_cut, self.pinned.clone())


class _View(_Source):
    def __init__(self, base: _Source, view: Callable[[torch.Tensor], torch.Tensor], keeps_rows: bool = False) -> None:
        self.base = base
        self.keeps_rows = keeps_rows
        self.view = view
        self.origin = base.origin
        self.mapped = None

    def __call__(self, rows: Rows = None) -> torch.Tensor:
        return _view_of(self.base, self.view, self.keeps_rows, rows)

    def pin(self) -> torch.Tensor:
        return self.view(self.base.pin())

    def lend(self) -> Make:
        return partial(_view_of, self.base.lend(), self.view, self.keeps_rows)


def _view_of(make: Make, view: Callable[[torch.Tensor], torch.Tensor], keeps_rows: bool, rows: Rows) -> torch.Tensor:
    return view(make(rows)) if keeps_rows else _cut(view(make(None)), rows)


class OnDisk(Deferred):
    """Casts, merges and deep copies stay pending. A weight that a script reads or edits becomes an ordinary one."""

    source: _Source
    is_raw = False  # still on its way from the file to a module
    owner: torch.Tensor | None = None  # the parameter that this was detached from

    @classmethod
    def of(cls, mapped: torch.Tensor, dtype: torch.dtype) -> OnDisk:
        stored = _Stored(mapped)
        return cls._like(mapped, _Source(partial(stored.read, dtype), stored, mapped), dtype, is_raw=True)

    @classmethod
    def _like(
        cls,
        like: torch.Tensor,
        source: _Source,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        is_raw: bool = False,
    ) -> OnDisk:
        tensor = cls(like.shape, dtype or like.dtype, device or like.device, source, like.stride())
        tensor.is_raw = is_raw
        return tensor

    def _copy(self, dtype: torch.dtype, device: torch.device) -> OnDisk:
        make, mapped = self.source.lend(), self.source.mapped
        is_exact = mapped is not None and (self.dtype == mapped.dtype or self.itemsize > mapped.itemsize)
        source = _Source(
            lambda rows: make(rows).to(device, dtype, copy=True), self.source.origin, mapped if is_exact else None
        )
        return self._like(self, source, dtype, device, self.is_raw)

    def computed(self, shape: torch.Size, dtype: torch.dtype, compute: Callable[[], torch.Tensor]) -> OnDisk:
        """Values that `compute` makes from these, once they are needed."""
        source = _Source(lambda rows: _cut(compute(), rows), self.source.origin)
        return OnDisk(shape, dtype, self.device, source)

    def _in_my_role(self, value: torch.Tensor) -> torch.Tensor:
        if not isinstance(self, torch.nn.Parameter):
            return value
        if not isinstance(value, OnDisk):
            return torch.nn.Parameter(value, self.requires_grad)
        vars(value)["_is_param"] = True  # how `nn.Parameter` marks a subclass
        return value.requires_grad_(self.requires_grad)

    def _become(self, value: torch.Tensor) -> None:
        """In place, so that modules and optimizers that hold this object keep working."""
        with torch.inference_mode(False):
            alias = self._like(value, value.source) if isinstance(value, OnDisk) else value.detach()
            successor = self._in_my_role(alias)
        own = ("source", "owner", "is_raw", "_is_param")
        vars(successor).update({key: item for key, item in vars(self).items() if key not in own})
        torch.utils.swap_tensors(self, successor)

    def unmap(self) -> None:
        """Let go of the file, once the values are stored elsewhere."""
        source, vars(self)["source"] = self.source, None
        if source is not None and source.mapped is not None and source.origin.was_viewed:
            source.origin.check()  # it may have changed while it was copied

    def load(self) -> torch.Tensor:
        if self.source is None:
            raise RuntimeError("This parameter was replaced when its model was sharded. Get it from the model again.")
        source, owner = self.source, self.owner
        values = source.pin()
        if isinstance(owner, OnDisk) and owner.source is source:
            owner.load()
        with suppress(RuntimeError):  # autograd holds this object, which then stands for the pinned values
            self._become(values)
        return values

    # These reach for memory without going through the dispatcher.
    def data_ptr(self) -> int:
        return self.load().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.load().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.load().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._in_my_role(self.load()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return memo.setdefault(id(self), self._in_my_role(self._copy(self.dtype, self.device)))

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__() if self.source is None else repr(self._in_my_role(self.source()))

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        first = args[0] if args and isinstance(args[0], OnDisk) else None
        attribute = func.__self__.__name__ if name == "set" and func.__name__ == "__set__" else None  # type: ignore[attr-defined]
        with torch._C.DisableTorchFunctionSubclass():
            if name in NEEDS_NO_VALUES or attribute == "requires_grad" or (attribute == "grad" and args[1] is None):
                return func(*args, **kwargs)
            if first is not None and first.source is not None:
                if attribute == "data":
                    return None if args[1] is first else first._become(args[1])
                if name == "detach":
                    alias = cls._like(first, first.source)
                    alias.owner = first if isinstance(first, torch.nn.Parameter) else first.owner
                    return alias
                if name in _CASTS and not (first.requires_grad and torch.is_grad_enabled()):
                    sample = torch.empty(0, dtype=first.dtype, device=first.device)
                    cast = func(sample, *args[1:], **kwargs)
                    return first if cast is sample else first._copy(cast.dtype, cast.device)
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, OnDisk) and (not tensor.is_raw or name in _NEEDS_MEMORY):
                    tensor.load()
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, packet = kwargs or {}, func.overloadpacket
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if (packet in _VIEWS or packet in _COPIES) and all(isinstance(x, OnDisk) and x.is_raw for x in tensors):
            return cls._postpone(func, args, kwargs, tensors[0])
        may_alias = func._schema.is_mutable or func.is_view
        real_args, real_kwargs = tree_map_only(
            OnDisk, lambda x: x.source.pin() if may_alias else x.source(), (args, kwargs)
        )
        return func(*real_args, **real_kwargs)

    @classmethod
    def _postpone(cls, func: Any, args: Any, kwargs: dict[str, Any], first: Any) -> Any:
        def on_meta(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

        options = {key: value for key, value in kwargs.items() if key not in ("device", "pin_memory")}
        like = func(*tree_map_only(OnDisk, on_meta, args), **options)
        wrap = partial(cls._like, device=kwargs.get("device") or first.device, is_raw=True)
        keeps_rows = isinstance(like, torch.Tensor) and like.dim() > 0 and _keeps_rows(func, args, like.dim())
        if func.overloadpacket in _COPIES:
            lent = tree_map_only(OnDisk, lambda x: _Source(x.source.lend(), x.source.origin), args)

            def make(rows: Rows) -> torch.Tensor:
                if rows is not None and func.overloadpacket is aten.stack and not keeps_rows:
                    return func([part() for part in lent[0][rows]])  # such as some of a layer's experts
                if keeps_rows:
                    return func(*tree_map_only(_Source, lambda part: part(rows), lent), **kwargs)
                return _cut(func(*tree_map_only(_Source, _Source.__call__, lent), **kwargs), rows)

            return wrap(like, _Source(make, first.source.origin))
        rest = args[1:]
        if isinstance(like, torch.Tensor):
            return wrap(like, _View(first.source, lambda base: func(base, *rest, **kwargs), keeps_rows))
        return [
            wrap(part, _View(first.source, lambda base, i=i: func(base, *rest, **kwargs)[i]))  # type: ignore[misc]
            for i, part in enumerate(like)
        ]


def cheapest_view(tensor: torch.Tensor, rows: Rows = None) -> torch.Tensor:
    """The values of `tensor`, to be copied into its dtype. They may be in the file's, so a slice reads only itself.

    Of a tensor that is stacked from many in the file, only `rows` are read.
    """
    if isinstance(tensor, OnDisk) and tensor.source.mapped is not None:
        tensor.source.origin.check()
        tensor.source.origin.was_viewed = True
        return _cut(tensor.source.mapped, rows)
    if isinstance(tensor, OnDisk) and tensor.kept is None:
        return tensor.source(rows).detach()
    return _cut(realize(tensor).detach(), rows)


def sample_checksum(tensor: torch.Tensor) -> int:
    """Of the first values in the file of a deferred tensor. It tells apart ranks that loaded different files."""
    return tensor.source.origin.sample() if isinstance(tensor, OnDisk) and tensor.source is not None else 0
