"""A tensor that knows its layout, and never lets a shard pass for the whole."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from colo_plugin.comm.group import Group, world_rank
from colo_plugin.tensor.distspec import DistSpec
from colo_plugin.tensor.layout import Partial, Placement, ProcessMesh, Replicate, Shard, TensorLayout
from colo_plugin.tensor.operations import ELEMENTWISE, KEEPS_SUMS, METADATA, operation_name
from colo_plugin.tensor.process_group import ColoTensorSpec, ProcessGroup, spell_out
from colo_plugin.tensor.transfer import Reshard, take, transfer

_plain = torch._C.DisableTorchFunctionSubclass


class ColoTensor(torch.Tensor):
    """This rank's shard of a larger tensor. `.shape` is local; `size_global()` is the whole."""

    placed: TensorLayout

    def __new__(cls, t: torch.Tensor, spec: ColoTensorSpec | None = None) -> Self:
        spec = spec or ColoTensorSpec(ProcessGroup())
        return cls.wrap(t, _layout_of_shards(t, *spell_out(spec.dist_attr, spec.pg.tp_ranks())))

    def __init__(self, t: torch.Tensor, spec: ColoTensorSpec | None = None) -> None:
        pass

    @classmethod
    def from_torch_tensor(cls, t: torch.Tensor, spec: ColoTensorSpec | None = None) -> Self:
        return cls(t, spec)

    @classmethod
    def wrap(cls, local: torch.Tensor, layout: TensorLayout) -> Self:
        with _plain():
            tensor = local.as_subclass(cls)
        tensor.placed = layout
        return tensor

    def to_local(self) -> torch.Tensor:
        """The shard as a plain tensor; empty on a rank outside the mesh."""
        with _plain():
            return self.as_subclass(torch.Tensor)

    def _as_block(self) -> ColoTensor:
        """The same value, with all of the block that `placed` gives this rank."""
        return self

    def size_global(self, dim: int | None = None) -> Any:
        return torch.Size(self.placed.shape) if dim is None else self.placed.shape[dim]

    def view_global(self, *shape: Any) -> ColoTensor:
        """A view of the whole tensor, replicated."""
        block = self._as_block()
        whole = block if block.placed.is_whole else block.redistribute(DistSpec())
        return whole.view(*shape)  # type: ignore[return-value]

    def redistribute(self, dist_attr: DistSpec) -> ColoTensor:
        """The same value in another layout over the same ranks. Differentiable."""
        return reshard(self, *spell_out(dist_attr, self.placed.mesh.ranks))

    def set_dist_spec(self, dist_attr: DistSpec) -> None:
        """Change the layout in place."""
        if self.grad_fn is not None or isinstance(self, torch.nn.Parameter):
            raise RuntimeError("A parameter or a result in a graph cannot change in place. Use redistribute().")
        with torch.no_grad():
            moved, grad = self.redistribute(dist_attr), self.grad
            grad = None if grad is None else grad.redistribute(dist_attr).to_local()  # type: ignore[attr-defined]
        with _plain():
            self.grad, self.data, self.placed = None, moved.to_local(), moved.placed
            self.grad = grad

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ColoTensor({self.to_local()}, whole={self.placed.shape}, placements={list(self.placed.placements)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = torch.Tensor._make_subclass(type(self), self.to_local().detach().clone(), self.requires_grad)
        copy.placed = self.placed
        return memo.setdefault(id(self), copy)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        with _plain():
            if name in METADATA or only_lends_dtype(name, args):
                return func(*args, **kwargs)
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            layouts = [x.placed for x in tensors if isinstance(x, ColoTensor)]
            split = next((x for x in layouts if not x.is_whole or world_rank() not in x.mesh.ranks), None)
            if split and not _works_on_shards(name, split, tensors):
                raise RuntimeError(
                    f"{name} on a shard of a {split.shape} tensor would not give the whole tensor's result. Call "
                    "to_local() to work on the shard, or redistribute(distspec.replicate()) on every rank."
                )

            def place(result: torch.Tensor) -> torch.Tensor:
                if type(result) is not torch.Tensor:
                    return result
                whole = TensorLayout(tuple(result.shape), layouts[0].mesh, (Replicate(),) * len(layouts[0].placements))
                return ColoTensor.wrap(result, split or whole)

            result = func(*args, **kwargs)
            return result if isinstance(result, torch.Size) else tree_map_only(torch.Tensor, place, result)


def only_lends_dtype(name: str, args: Sequence[Any]) -> bool:
    """As in `x.to(weight)`."""
    return name in ("to", "type_as") and not isinstance(args[0], ColoTensor)


def shard_tensor(value: torch.Tensor, mesh: ProcessMesh, placements: Sequence[Placement]) -> ColoTensor:
    """A ColoTensor from the whole value, which every rank passes."""
    layout = TensorLayout(tuple(value.shape), mesh, tuple(placements))
    if value.requires_grad:
        return reshard(ColoTensor.wrap(value, layout.replicated()), mesh, placements)
    return ColoTensor.wrap(take(value, layout), layout)


def reshard(t: ColoTensor, mesh: ProcessMesh, placements: Sequence[Placement]) -> ColoTensor:
    """The same value on any mesh, with any placements. Every rank of both meshes calls it."""
    target, world = TensorLayout(t.placed.shape, mesh, tuple(placements)), Group.of()
    if strangers := set(mesh.ranks + t.placed.mesh.ranks) - set(world.ranks):
        raise ValueError(f"Ranks {sorted(strangers)} are not among the {world.size} that were launched.")
    return ColoTensor.wrap(Reshard.apply(t._as_block().to_local(), t.placed, target, world), target)


def _works_on_shards(name: str, layout: TensorLayout, tensors: list[torch.Tensor]) -> bool:
    if name not in (KEEPS_SUMS if Partial() in layout.placements else ELEMENTWISE):
        return False
    if name == "where" and len(tensors) == 1:  # that form returns indices
        return False
    ndim, cut_dims = len(layout.shape), {p.dim for p in layout.placements if isinstance(p, Shard)}

    def lines_up(tensor: torch.Tensor) -> bool:
        if isinstance(tensor, ColoTensor) and not tensor.placed.is_whole:
            return tensor.placed == layout
        if tensor.requires_grad and torch.is_grad_enabled():  # its gradient would be this shard's share only
            return False
        sizes = enumerate(tensor.shape, start=ndim - tensor.dim())
        return all(
            dim >= 0 and (size == 1 or (dim not in cut_dims and size == layout.shape[dim])) for dim, size in sizes
        )

    return all(map(lines_up, tensors))


def _layout_of_shards(local: torch.Tensor, mesh: ProcessMesh, placements: tuple[Placement, ...]) -> TensorLayout:
    """Shards may be of unequal size, so the ranks tell each other their shapes."""
    given = TensorLayout(tuple(local.shape), mesh, placements)
    if given.is_whole:
        return given
    rows = TensorLayout((len(mesh.ranks), local.dim()), ProcessMesh(mesh.ranks, ["tp"]), (Shard(0),))
    mine = torch.tensor([local.shape], device=local.device)
    shapes = transfer(mine, rows, rows.replicated(), Group.of()).view(*mesh.shape, -1)
    whole, exact = shapes.flatten(0, -2)[0].tolist(), []
    for axis, placement in enumerate(given.placements):
        assert isinstance(placement, Shard)
        sizes = shapes[..., placement.dim].movedim(axis, 0).reshape(mesh.shape[axis], -1)[:, 0].tolist()
        whole[placement.dim] = sum(sizes)
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        exact.append(Shard(placement.dim, tuple((span,) for span in spans)))
    for layout in (TensorLayout(tuple(whole), mesh, placements), TensorLayout(tuple(whole), mesh, tuple(exact))):
        if [list(layout.local_shape(rank)) for rank in mesh.ranks] == shapes.flatten(0, -2).tolist():
            return layout
    raise ValueError(f"Shards of shapes {shapes.flatten(0, -2).tolist()} do not fit together under {placements}.")
