"""One call of a torch function with a `TokenShard` among its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from colo_plugin.ops.tokens.collectives import shared
from colo_plugin.ops.tokens.layout import TokenLayout
from colo_plugin.tensor.operations import is_in_place


class Call(NamedTuple):
    func: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shard: Any  # the first `TokenShard`

    @property
    def tokens(self) -> TokenLayout:
        return self.shard.tokens

    def is_shard(self, value: Any) -> bool:
        return isinstance(value, type(self.shard))

    @property
    def acts_on_shard(self) -> bool:
        """Whether it is the first argument, and the only one that is split."""
        others = (*self.args[1:], *self.kwargs.values())
        return bool(self.args) and self.args[0] is self.shard and not any(map(self.is_shard, others))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def on_local(self) -> Any:
        local = self.shard.local
        return self.with_tensors(lambda x: local if x is self.shard else self.shared(x))

    def shared(self, x: Any) -> torch.Tensor:
        """An operand that each rank needs whole."""
        return shared(x.whole(self.name) if self.is_shard(x) else x, self.shard.group)

    def on_shape(self, shape: Any) -> torch.Tensor:
        """The call on an empty stand-in for the shard."""
        return self.func(torch.empty(shape, dtype=self.shard.dtype, device="meta"), *self.args[1:], **self.kwargs)

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        args = [change(x) if isinstance(x, torch.Tensor) else x for x in self.args]
        kwargs = {key: change(x) if isinstance(x, torch.Tensor) else x for key, x in self.kwargs.items()}
        return self.func(*args, **kwargs)

    def aligned(self, x: torch.Tensor, from_end: int) -> torch.Tensor:
        """This rank's part of an operand whose dim `from_end`, a negative one, has the tokens or broadcasts to them."""
        if x.dim() >= -from_end and x.shape[from_end] == self.tokens.length:
            return self.shard.own_part(x, x.dim() + from_end)
        return self.shared(x)

    def wrap(self, result: Any, tokens: TokenLayout) -> Any:
        """An operation in place gives back the shard that it was given."""
        if isinstance(result, torch.Tensor):
            first = self.args[0] if self.args else None
            if self.is_shard(first) and result is first.local and tokens == first.tokens:  # type: ignore[union-attr]
                if is_in_place(self.func) or self.kwargs.get("inplace"):
                    first.follow_edit()  # type: ignore[union-attr]
                return first
            return self.shard.like(result, tokens)
        return type(result)([self.shard.like(each, tokens) for each in result])
