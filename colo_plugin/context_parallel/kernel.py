"""Calls a model's attention function on some of its heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from colo_plugin.context_parallel.heads import Heads
from colo_plugin.context_parallel.mask import LazyMask, attend_in_tiles
from colo_plugin.params.patches import Patches
from colo_plugin.tensor.deferred import realize

_SINKS = ("s_aux", "sinks")


@dataclass(frozen=True)
class Attention:
    """One call of `function(module, query, key, value, mask, **options)`, which returns its output and more."""

    function: Callable[..., Any]
    module: nn.Module
    mask: Any
    options: dict[str, Any]
    can_tile: bool  # its result depends on the tokens' places only through the mask

    def with_values(self, change: Callable[[Any], Any]) -> Attention:
        options = {name: change(value) for name, value in self.options.items()}
        return replace(self, mask=change(self.mask), options=options)

    def run(self, tensors: Sequence[torch.Tensor], heads: Heads, num_heads: int) -> torch.Tensor:
        """On queries, keys and values that have `heads`, out of `num_heads`."""
        query, key, value = tensors
        if (kv_heads := heads.kv_of_each_query) is not None:
            key, value = (
                torch.stack([each[head] for head in kv_heads], 1) for each in (key.unbind(1), value.unbind(1))
            )
        own = slice(heads.queries.start, heads.queries.stop)
        options = {name: _own_heads(name, option, own, num_heads) for name, option in self.options.items()}
        attributes: dict[str, Any] = {"num_key_value_groups": query.shape[1] // key.shape[1]}
        attributes["sinks"] = _own_heads("sinks", getattr(self.module, "sinks", None), own, num_heads)

        def kernel(*args: Any, **overrides: Any) -> torch.Tensor:
            with Patches() as patches:
                for name in filter(lambda name: hasattr(self.module, name), attributes):
                    patches.set(self.module, name, attributes[name])
                return self.function(self.module, *args, **options | overrides)[0]

        has_bias = any(isinstance(option, torch.Tensor) and option.dim() > 2 for option in options.values())
        if isinstance(self.mask, LazyMask) and self.can_tile and not has_bias and _fits(self.mask, query, key):
            return attend_in_tiles(kernel, query, key, value, self.mask)
        return kernel(query, key, value, _own_heads("mask", realize(self.mask), own, num_heads))

    @torch.no_grad()
    def keeps_heads_apart(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dealt: list[Heads], length: int
    ) -> bool:
        """Whether, on a row of random tokens, each rank's heads alone give what they give among all."""
        generator = torch.Generator().manual_seed(0)
        inputs = []
        for x in (query, key, value):
            noise = torch.randn(1, x.shape[1], length, x.shape[3], generator=generator, device="cpu")
            inputs.append(noise.to(x.device, x.dtype))
        options = {name: x for name, x in self.options.items() if name in _SINKS or not isinstance(x, torch.Tensor)}
        small = replace(self, mask=None, options=options | dict.fromkeys(options.keys() & {"dropout"}, 0.0))
        num_heads = query.shape[1]
        try:
            want = small.run(inputs, Heads(range(num_heads), range(key.shape[1]), dealt[0].group_size), num_heads)
            parts = [small.run(heads_of(inputs, heads), heads, num_heads) for heads in dealt if heads.queries]
            error = (torch.cat(parts, 2) - want).abs().max() / want.abs().max()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # any kernel may raise anything
            return False
        return bool(error <= max(4 * torch.finfo(want.dtype).eps, 1e-3))


def heads_of(tensors: list[torch.Tensor], heads: Heads) -> list[torch.Tensor]:
    """Of queries, keys and values."""
    spans = (heads.queries, heads.kv, heads.kv)
    return [x[:, span.start : span.stop] for x, span in zip(tensors, spans, strict=True)]


def _fits(mask: LazyMask, query: torch.Tensor, key: torch.Tensor) -> bool:
    return mask.shape == (len(query), 1, query.shape[2], key.shape[2])


def _own_heads(name: str, value: Any, own: slice, num_heads: int) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if name in _SINKS and value.shape == (num_heads,):
        return value[own]
    return value[:, own] if value.dim() == 4 and value.shape[1] == num_heads else value
