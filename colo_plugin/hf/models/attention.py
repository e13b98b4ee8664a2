"""Puts context parallelism into transformers' attention and mask interfaces. Other models' calls pass through."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from transformers import masking_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from colo_plugin.config import refuse
from colo_plugin.context_parallel.kernel import Attention
from colo_plugin.context_parallel.mask import LazyMask, MaskRule
from colo_plugin.context_parallel.ulysses import attend
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.models.trl_head import score_own_tokens
from colo_plugin.ops.tokens.shard import TokenShard, whole_of
from colo_plugin.params.patches import Patches

LARGEST_DENSE_MASK = 2**20  # elements, for each row
# Under any conjunction of these, a query sees a run of keys with itself among them.
_RUNS = (
    "and_masks", "causal_mask_function", "bidirectional_mask_function", "sliding_window_overlay", "chunked_overlay",
    "sliding_window_bidirectional_overlay", "packed_sequence_mask_function", "remap_positions_for_packed_sequence",
)  # fmt: skip
_users: set[int] = set()
_seam = Patches()


def install(sharded: ShardedModel) -> None:
    """Recomputation calls attention outside any call of the model, so that seam stays for as long as it is sharded."""
    if sharded.engine.mesh.cp.size == 1:
        return
    if not _users:
        _seam.wrap(ALL_ATTENTION_FUNCTIONS, "get_interface", _get_interface)
    _users.add(id(sharded))
    sharded.patches.on_undo(partial(_leave, id(sharded)))
    for name in sharded.structure.above_text_layers:
        sharded.patches.wrap(sharded.structure.modules[name], "_call_impl", _call_model)


def _leave(user: int) -> None:
    _users.discard(user)
    if not _users:
        _seam.undo()


def _get_interface(get: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    function = get(*args, **kwargs)
    return function if torch.compiler.is_compiling() else update_wrapper(partial(_attend, function), function)


def _attend(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if len(args) == 4 and "attention_mask" in options:
        args = (*args, options.pop("attention_mask"))
    if len(args) != 5 or not any(isinstance(x, TokenShard | LazyMask) for x in args) or not _is_usual(*args[1:4]):
        return function(*args, **options)
    module, query, key, value, mask = args
    if "attentions" in (output_capturing._active_collector.get() or {}):
        if isinstance(query, TokenShard):
            refuse(["output_attentions grows with the square of the length, which cp_degree avoids. Remove either."])
        return function(*args, **options)
    origin = getattr(function, "__globals__", {}).get("__name__", "")  # `functools.wraps` copies `__module__`
    attention = Attention(function, module, mask, options, can_tile=origin.startswith("transformers."))
    return attend(attention, query, key, value, is_known=origin.startswith("transformers.integrations.")), None


def _is_usual(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    is_4d = query.dim() == key.dim() == value.dim() == 4
    return is_4d and key.shape[:3] == value.shape[:3] and query.shape[1] % key.shape[1] == 0


def _call_model(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The other kinds of mask are small: flash attention's is a row, and flex attention's has one entry a block."""
    dense = (masking_utils.sdpa_mask, masking_utils.eager_mask)
    lazy = {name: partial(_lazy_mask, make) for name, make in ALL_MASK_ATTENTION_FUNCTIONS.items() if make in dense}
    with Patches() as patches:
        patches.set(ALL_MASK_ATTENTION_FUNCTIONS, "_local_mapping", ALL_MASK_ATTENTION_FUNCTIONS._local_mapping | lazy)
        score_own_tokens(patches)
        return call(*args, **kwargs)


class _MaskIsNeeded(Exception):
    pass


def _stop(*_: Any) -> None:
    raise _MaskIsNeeded


def _lazy_mask(make: Callable[..., Any], /, **given: Any) -> torch.Tensor | None:
    given["attention_mask"] = padding = whole_of(given.get("attention_mask"))  # type: ignore[arg-type]
    shape = (given["batch_size"], 1, given["q_length"], given["kv_length"])
    is_cached = bool(given.get("q_offset") or given.get("kv_offset"))
    if is_cached or shape[2] * shape[3] <= LARGEST_DENSE_MASK or (padding is not None and padding.shape[1] != shape[3]):
        return make(**given)
    try:
        return make(**given | {"mask_function": _stop, "use_vmap": False})  # `None`, if the kernel can do without
    except _MaskIsNeeded:
        pass
    function = given.get("mask_function", masking_utils.causal_mask_function)
    device = torch.device(given.get("device", "cpu"))

    def block(row: int, queries: slice, keys: slice) -> torch.Tensor:
        sizes = {"batch_size": 1, "q_length": queries.stop - queries.start, "kv_length": keys.stop - keys.start}
        tile = {
            "q_offset": queries.start,
            "kv_offset": keys.start,
            "mask_function": lambda first, *indices: function(first + row, *indices),
            "attention_mask": None if padding is None else padding[row : row + 1],
            "allow_is_causal_skip": False,
            "allow_is_bidirectional_skip": False,
        }
        return make(**given | sizes | tile)

    def sees(rows: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return function(rows, rows.new_zeros(()), queries, keys)

    has_runs = shape[2] == shape[3] and all(map(_keeps_runs, _parts_of(function)))
    dtype = torch.bool if make is masking_utils.sdpa_mask else given.get("dtype", torch.float32)
    mask = LazyMask(shape, dtype, device, cache(lambda: make(**given).contiguous()))
    mask.rule = MaskRule(shape, device, block, sees if has_runs else None, padding)
    return mask


def _parts_of(function: Any) -> Iterator[Any]:
    """A mask function, and those that it is made of."""
    yield function
    for value in inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ():
        for part in filter(callable, value if isinstance(value, tuple) else (value,)):
            yield from _parts_of(part)


def _keeps_runs(function: Any) -> bool:
    is_the_librarys = inspect.isfunction(function) and function.__module__ == masking_utils.__name__
    return is_the_librarys and function.__qualname__.partition(".")[0] in _RUNS
