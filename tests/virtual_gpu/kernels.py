"""Every CUDA kernel: the CPU's own, run on the same bytes, and charged by the cost model.

In a dry run, a kernel that touches a blank tensor only works out the shapes of its results.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from . import costs, streams
from .state import backstage, is_blank, run, tensors_in

aten = torch.ops.aten
host_alias = torch.ops.virtual_gpu.host_alias.default
libraries: list[torch.library.Library] = []
generators = tuple(torch.Generator() for _ in range(8))
shapes_seen: dict[tuple, object] = {}

# The host needs their results, if only for the size.
SYNCING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_consecutive", "bincount"}
READING_ROWS = {"index_select", "gather", "index", "nll_loss_forward"}
WRITING_ROWS = {"index_add": 3, "index_copy": 3, "scatter_add": 3, "index_put_": 2, "_index_put_impl_": 2, "scatter": 2}
# Where torch would otherwise use a slow composite that CUDA builds do not.
NATIVE_ON_CUDA = [
    aten._foreach_norm.Scalar,
    aten._foreach_mul_.Tensor,
    aten._foreach_mul_.Scalar,
    aten._foreach_div_.Scalar,
    aten._foreach_add_.Scalar,
    aten._foreach_add_.List,
    aten._foreach_zero_.default,
    aten._foreach_copy_.default,
    aten._grouped_mm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.native_layer_norm.default,
]


def swap(value: object, change: Callable[[Tensor], object]) -> object:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(swap(item, change) for item in value)
    return value


def on_host(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    if not tensor.untyped_storage().nbytes():
        raise RuntimeError("CUDA error: an illegal memory access was encountered. The tensor's storage was freed.")
    return host_alias(tensor)


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def bytes_of(tensor: Tensor) -> int:
    """An expanded tensor is read from memory only once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def shapes_of(op: Callable, args: list, kwargs: dict) -> object:
    """The results of `op` as meta tensors. Many meta kernels are slow Python, so they run once for each shape."""
    key = (op, repr(swap([args, list(kwargs.items())], lambda t: (tuple(t.shape), t.stride(), t.dtype))))
    if key not in shapes_seen:
        options = {name: torch.device("meta") if name == "device" else swap(v, on_meta) for name, v in kwargs.items()}
        shapes_seen[key] = op(*swap(list(args), on_meta), **options)
    return shapes_seen[key]


def spread_evenly(indices: Tensor, choices: int) -> None:
    """Blank scores have no winner. Taking the choices in turn gives a router a perfectly even load."""
    on_host(indices).copy_(torch.arange(indices.numel()).remainder(choices).view(indices.shape))


def skip(op: Callable, name: str, args: list, kwargs: dict, written: list[Tensor], device: torch.device) -> object:
    returns = op._schema.returns
    if written and (not returns or all(tensor.numel() for tensor in written)):
        result = tuple(written) if len(returns) > 1 else written[0] if returns else None
    else:
        # The shape of an indexed tensor depends on the values of a mask.
        shapes = op(on_meta(args[0]), swap(args[1], on_host)) if name == "index" else shapes_of(op, args, kwargs)
        if written:
            for tensor, shape in zip(written, tensors_in([shapes]), strict=False):
                tensor.resize_(shape.shape)
            return tuple(written) if len(returns) > 1 else written[0]
        result = swap(shapes, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device))
    if name == "topk":
        spread_evenly(result[1], args[0].shape[args[2] if len(args) > 2 else -1])
    return result


def with_device_generator(op: Callable, device: torch.device, /, *args: object, **kwargs: object) -> object:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return op(*args, **kwargs)
    generator = generators[device.index or 0]
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    result = op(*args, **kwargs)
    generator.set_state(torch.get_rng_state())
    torch.set_rng_state(host_state)
    return result


def cpu_version(op: Callable, name: str) -> Callable:
    """What CUDA's kernels can do and the CPU's cannot."""
    if name in costs.MATMULS and op._overloadname.startswith("dtype"):
        return functools.partial(widened_product, getattr(torch, name))
    if name == "histc":
        return lambda values, *args, **kwargs: op(values.double(), *args, **kwargs).to(values.dtype)
    return op


def widened_product(product: Callable, *args: object, out: Tensor | None = None, **scales: float) -> Tensor:
    *operands, dtype = args
    left, right = operands[-2:]
    if left.dtype != right.dtype or dtype not in (left.dtype, torch.float32):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return product(*(operand.to(dtype) for operand in operands), out=out, **scales)


def compute(op: Callable, args: list, kwargs: dict, written: list[Tensor], device: torch.device) -> object:
    twins = {id(tensor): on_host(tensor) for tensor in tensors_in([args, list(kwargs.values())])}
    originals = {id(twins[id(tensor)]): tensor for tensor in written}

    def twin(tensor: Tensor) -> Tensor:
        return twins[id(tensor)]

    def to_device(value: Tensor) -> Tensor:
        target = originals.get(id(value))
        if target is None:
            target = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        elif target.shape == value.shape:
            return target
        on_host(target.resize_(value.shape)).copy_(value)
        return target

    options = {name: torch.device("cpu") if name == "device" else swap(v, twin) for name, v in kwargs.items()}
    return swap(with_device_generator(op, device, *swap(args, twin), **options), to_device)


def check_devices(name: str, given: dict, tensors: list[Tensor], written: list[Tensor], device: torch.device) -> None:
    indices = given.get("indices") if isinstance(given.get("indices"), list) else []
    for tensor in tensors:
        is_scalar = tensor.is_cpu and not tensor.dim() and not any(tensor is other for other in written)
        if tensor.device != device and not is_scalar and not any(tensor is index for index in indices):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got {device} and {tensor.device}"
            )


def charge(name: str, args: list, given: dict, reads: list[Tensor], writes: list[Tensor]) -> None:
    machine = run.machine
    moved = sum(map(bytes_of, {id(tensor): tensor for tensor in reads}.values())) + sum(map(bytes_of, writes))
    arithmetic = 0.0
    if name in costs.MATMULS:
        arithmetic = costs.matmul_seconds(machine, name, args)
        name = "matmul"
    elif "flash_attention" in name:
        arithmetic = costs.attention_seconds(machine, given)
        name = "attention"
    elif name in READING_ROWS:
        moved = 2 * bytes_of(writes[0])
    elif name in WRITING_ROWS and writes[0] is args[0]:
        moved = 3 * sum(map(bytes_of, tensors_in([args[WRITING_ROWS[name]]])))
    streams.launch(name, reads, writes, costs.kernel_seconds(machine, arithmetic, moved))


@functools.cache
def signature(op: Callable) -> tuple[str, list[str], list[bool], list[str]]:
    name = op._schema.name.partition("::")[2]
    arguments = op._schema.arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    if name.startswith("_fused_") and "grads" in written:  # only a loss scale makes them change
        written.remove("grads")
    return name, [a.name for a in arguments], [str(a.type) == "Tensor" for a in arguments], written


def as_tensor(value: object) -> object:
    """The dispatcher unwraps a scalar that stands for a tensor."""
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return value


def grows_blank(op: Callable, name: str, args: list, kwargs: dict, tensors: list[Tensor]) -> bool:
    """A row against a column, as in a mask of a million tokens by a million, must not really be computed."""
    if not run.is_dry or sum(tensor.numel() >= 256 for tensor in tensors) < 2:
        return False
    can_grow = name in costs.MATMULS or torch.Tag.pointwise in op.tags
    return can_grow and any(map(is_blank, tensors_in([shapes_of(op, args, kwargs)])))


def kernel(op: Callable, *args: object, **kwargs: object) -> object:
    with backstage():
        name, names, wants_tensor, written_names = signature(op)
        args = [as_tensor(value) if wanted else value for value, wanted in zip(args, wants_tensor, strict=False)]
        given = dict(zip(names, args, strict=False)) | kwargs
        tensors = tensors_in(given.values())
        written = tensors_in(given.get(key) for key in written_names)
        on_device = [tensor for tensor in tensors if tensor.is_cuda]
        device = on_device[0].device if on_device else kwargs["device"]
        check_devices(name, given, tensors, written, device)
        if any(map(is_blank, tensors)) or grows_blank(op, name, args, kwargs, tensors):
            result = skip(op, name, args, kwargs, written, device)
        else:
            result = compute(cpu_version(op, name), args, kwargs, written, device)
        inputs = tensors_in(value for key, value in given.items() if key != "out")
        reads = [] if name in ("fill_", "zero_", "_foreach_zero_") else [t for t in inputs if t.is_cuda]
        charge(name, args, given, reads, written or tensors_in([result]))
        is_masked = name == "index" and any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if name in SYNCING or is_masked:
            streams.current_stream().synchronize()
        return result


def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    with backstage():
        source = as_tensor(source)
        if target.is_meta or not target.numel():
            return target
        if not is_blank(target) and not is_blank(source):
            on_host(target).copy_(on_host(source))
        if target.is_cuda and source.is_cuda:
            seconds = costs.kernel_seconds(run.machine, 0, target.nbytes + bytes_of(source))
            streams.launch("copy" if target.dtype == source.dtype else "cast", [source], [target], seconds)
        else:
            cross_pcie(target, source, non_blocking)
        return target


def cross_pcie(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    in_host = source if target.is_cuda else target
    way, link = ("upload", streams.UPLINK) if target.is_cuda else ("download", streams.DOWNLINK)
    # torch stages a strided tensor through pageable memory, and converts a dtype on the GPU only if it may not block.
    is_direct = in_host.is_pinned() and in_host.is_contiguous() and (non_blocking or source.dtype == target.dtype)
    size = in_host.nbytes
    seconds = costs.KERNEL_SECONDS + size / run.machine.pcie_bytes * (1 if is_direct else 2)
    run.counts[f"bytes {way}ed"] += size
    reads = [source] if source.is_cuda or is_direct else []
    writes = [target] if target.is_cuda or is_direct else []
    streams.launch(way, reads, writes, seconds, link)
    # The driver buffers a small pageable upload, and returns.
    if not non_blocking or (not is_direct and (source.is_cuda or size > 2**16)):
        streams.current_stream().synchronize()


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Like CUDA's fused kernels, the CPU's keeps no matrix of scores."""
    if dropout_p or query.dim() != 4 or query.shape[-1] != value.shape[-1] or getattr(attn_mask, "requires_grad", 0):
        math = aten._scaled_dot_product_attention_math
        mask = additive(attn_mask, query)
        return math(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    return flash(query, key, value, 0.0, is_causal, attn_mask=additive(attn_mask, query), scale=scale)[0]


def additive(mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)


def chunk_cat(tensors: list[Tensor], dim: int, num_chunks: int, *, out: Tensor) -> Tensor:
    with backstage():
        if not is_blank(out):
            on_host(out).copy_(aten._chunk_cat(swap(tensors, on_host), dim, num_chunks))
        charge("copy", [], {}, tensors, [out])
        return out


def set_storage(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return tensor.set_(storage, 0, (storage.nbytes() // tensor.itemsize,), (1,))


def install() -> None:
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(kernel, "CUDA")
    operators = torch.library.Library("aten", "IMPL")
    operators.impl("copy_", copy_, "CUDA")
    operators.impl("_chunk_cat.out", chunk_cat, "CUDA")
    operators.impl("set_.source_Storage", set_storage, "CUDA")
    operators.impl("scaled_dot_product_attention", attention, "CUDA")
    operators.impl("scaled_dot_product_attention", attention, "AutogradCUDA")
    for op in NATIVE_ON_CUDA:
        operators.impl(op, functools.partial(kernel, op), "CUDA")
    libraries.extend([fallbacks, operators])
