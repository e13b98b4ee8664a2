"""Which torch operations mean the same on a shard as on the whole."""

from collections.abc import Callable
from typing import Any

import torch

METADATA = frozenset(
    [
        "shape",
        "size",
        "dim",
        "ndim",
        "ndimension",
        "numel",
        "nelement",
        "len",
        "dtype",
        "device",
        "layout",
        "stride",
        "storage_offset",
        "element_size",
        "itemsize",
        "nbytes",
        "untyped_storage",
        "data_ptr",
        "get_device",
        "is_cuda",
        "is_cpu",
        "is_meta",
        "is_xpu",
        "is_mps",
        "is_xla",
        "is_sparse",
        "is_quantized",
        "is_nested",
        "is_leaf",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "is_pinned",
        "is_shared",
        "is_inference",
        "requires_grad",
        "retains_grad",
        "retain_grad",
        "grad_fn",
        "output_nr",
        "version",
        "base",
        "names",
        "hash",
        "dir",
        "register_hook",
        "backward_hooks",
        "register_post_accumulate_grad_hook",
        "post_accumulate_grad_hooks",
        "set",
        "has_compatible_shallow_copy_type",
    ]
)

# These commute with a pending sum too.
KEEPS_SUMS = frozenset(
    ["data", "grad", "detach", "clone", "contiguous", "cpu", "cuda", "neg", "zero", "zeros_like", "empty_like"]
)

ELEMENTWISE = KEEPS_SUMS | frozenset(
    [
        "to",
        "float",
        "double",
        "half",
        "bfloat16",
        "long",
        "int",
        "bool",
        "copy",
        "fill",
        "ones_like",
        "full_like",
        "add",
        "radd",
        "iadd",
        "sub",
        "rsub",
        "isub",
        "subtract",
        "mul",
        "rmul",
        "imul",
        "multiply",
        "div",
        "rdiv",
        "idiv",
        "truediv",
        "rtruediv",
        "itruediv",
        "divide",
        "true_divide",
        "floordiv",
        "floor_divide",
        "mod",
        "remainder",
        "pow",
        "rpow",
        "ipow",
        "abs",
        "sign",
        "sqrt",
        "rsqrt",
        "square",
        "reciprocal",
        "exp",
        "expm1",
        "log",
        "log2",
        "log1p",
        "sin",
        "cos",
        "tanh",
        "erf",
        "sigmoid",
        "relu",
        "gelu",
        "silu",
        "softplus",
        "floor",
        "ceil",
        "round",
        "trunc",
        "clamp",
        "clip",
        "clamp_min",
        "clamp_max",
        "maximum",
        "minimum",
        "lerp",
        "addcmul",
        "addcdiv",
        "where",
        "masked_fill",
        "nan_to_num",
        "isnan",
        "isinf",
        "isfinite",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "and",
        "or",
        "xor",
        "invert",
        "logical_and",
        "logical_or",
        "logical_not",
        "type_as",
        "isclose",
        "sgn",
        "copysign",
        "fmax",
        "fmin",
        "hardshrink",
        "softshrink",
        "iand",
        "ior",
        "bitwise_and",
        "bitwise_or",
        "bitwise_not",
        "constant",
    ]
)

# In place, these set each element from its position and its own old value alone.
BY_POSITION = frozenset(
    [
        "setitem",
        "index_fill",
        "index_copy",
        "index_add",
        "index_put",
        "masked_scatter",
        "fill_diagonal",
        "tril",
        "triu",
        "normal",
        "uniform",
        "bernoulli",
    ]
)

RANDOM_LIKE = frozenset(["rand_like", "randn_like", "randint_like"])


def is_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    return name.startswith("__i") and name != "__invert__" if name.endswith("__") else name.endswith("_")


def operation_name(func: Callable[..., Any]) -> str:
    """`add` for `torch.add`, `add_` and `__add__`; a property's own name for its getter; `set` for any setter."""
    name = getattr(func, "__name__", "")
    return (func.__self__.__name__ if name == "__get__" else name).strip("_")  # type: ignore[attr-defined]


def for_each(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a `torch._foreach_` function one tensor at a time."""
    name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)
    method = getattr(torch.Tensor, name + "_" * is_in_place(func))
    results = []
    for index in range(len(args[0])):
        own = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
        options = {"value": own.pop()} if name in ("addcmul", "addcdiv") and len(own) == 4 else {}
        options |= {"p" if key == "ord" else key: value for key, value in kwargs.items()}
        results.append(method(*own, **options))
    return results
