"""Stands in for inductor: the same AOTAutograd graphs and min-cut partition, run by an interpreter.

Each run of nodes between matrix products, attention and collectives is charged as one kernel, which reads its inputs
and writes its outputs once. What lies between takes no device memory.
"""

import operator
from collections.abc import Callable

import torch
from torch import Tensor, fx

from . import costs, streams
from .kernels import bytes_of, on_host, on_meta, shapes_of, signature, swap, with_device_generator
from .state import backstage, is_blank, run, tensors_in

# Smaller steps let the partitioner recompute what is cheap, as inductor's do.
DECOMPOSED = """_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data nll_loss_forward
    nll_loss_backward silu silu_backward gelu gelu_backward sigmoid_backward tanh_backward native_layer_norm
    native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward logsumexp slice_backward select_backward"""
OWN_KERNELS = "convolution convolution_backward sort topk histc bincount cumsum nonzero embedding_dense_backward"
UNFUSED = costs.MATMULS | set(OWN_KERNELS.split())


class Fusion:
    """The kernel being built. Its values are CPU tensors, or meta tensors where they are blank."""

    def __init__(self) -> None:
        self.reads: dict[int, Tensor] = {}
        self.device: torch.device | None = None
        self.nodes: list[fx.Node] = []

    def take_in(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return tensor
        self.device = tensor.device
        self.reads[id(tensor)] = tensor
        return on_meta(tensor) if is_blank(tensor) else on_host(tensor)

    def add(self, node: fx.Node, args: list, kwargs: dict) -> object:
        self.nodes.append(node)
        self.device = kwargs.get("device") or self.device
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target.is_view:
            return node.target(*args, **kwargs)
        args = swap(args, self.take_in)
        kwargs = {name: swap(value, self.take_in) for name, value in kwargs.items()}
        if run.is_dry:
            shapes = shapes_of(node.target, args, kwargs)
            if any(t.is_meta or is_blank(t) for t in tensors_in([args, list(kwargs.values()), shapes])):
                return swap(shapes, on_meta)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        return with_device_generator(node.target, self.device, *args, **kwargs)

    def launch(self, values: dict[fx.Node, object]) -> None:
        """Move the values that are still needed to the device. Views of one result share its memory."""
        blocks: dict[int, Tensor] = {}

        def to_device(value: Tensor) -> Tensor:
            storage = value.untyped_storage()
            if storage._cdata not in blocks:
                block = torch.empty(storage.nbytes() // value.itemsize, dtype=value.dtype, device=self.device)
                if not value.is_meta:
                    on_host(block).copy_(value.as_strided(block.shape, (1,), 0))
                blocks[storage._cdata] = block
            return blocks[storage._cdata].as_strided(value.shape, value.stride(), value.storage_offset())

        values.update({node: swap(values[node], to_device) for node in self.nodes if node in values})
        reads = list(self.reads.values())
        writes = list(blocks.values())
        moved = sum(map(bytes_of, reads + writes))
        streams.launch("fused", reads, writes, costs.kernel_seconds(run.machine, 0, moved))


def joins(node: fx.Node, fusion: Fusion) -> bool:
    uses_fusion = any(source in fusion.nodes for source in node.all_input_nodes)
    if node.target is operator.getitem:
        return uses_fusion
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace not in ("aten", "prims"):
        return False
    name, _, _, written = signature(node.target)
    if name in UNFUSED or "attention" in name or written or not tensors_in([node.meta.get("val")]):
        return False
    if node.target.is_view:
        return uses_fusion
    return all(result.is_cuda for result in tensors_in([node.meta["val"]]))


def is_free(node: fx.Node, fusion: Fusion) -> bool:
    """A view of what is already on the device, or arithmetic on sizes, does not end a kernel."""
    is_kernel = isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view
    if is_kernel and tensors_in([node.meta.get("val")]):
        return False
    return not any(source in fusion.nodes for source in node.all_input_nodes)


def interpreter(module: fx.GraphModule, example_inputs: list) -> Callable:
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._unsafe_view.default):
        node.target = torch.ops.aten.view.default
    nodes = list(module.graph.nodes)
    last_user = {source: node for node in nodes for source in node.all_input_nodes}

    def call(inputs: list) -> object:
        streams.spend("host launches", costs.COMPILED_CALL_SECONDS)
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
        inputs.clear()  # so that saved tensors are freed at their last use
        fusion = Fusion()
        for node in nodes:
            if node.op == "placeholder":
                continue
            is_fused = node.op == "call_function" and joins(node, fusion)
            if fusion.nodes and not is_fused and (node.op == "output" or not is_free(node, fusion)):
                with backstage():
                    fusion.launch(values)
                fusion = Fusion()
            if node.op == "output":
                return list(fx.map_arg(node.args[0], values.get))
            values[node] = evaluate(module, node, values, fusion if is_fused else None)
            for source in node.all_input_nodes:
                if last_user[source] is node:
                    del values[source]
            if not node.users:
                del values[node]

    call._boxed_call = True
    return call


def evaluate(module: fx.GraphModule, node: fx.Node, values: dict, fusion: Fusion | None) -> object:
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(module)
    args = [list(value) if isinstance(value, list) else value for value in fx.map_arg(node.args, values.get)]
    kwargs = dict(fx.map_arg(node.kwargs, values.get))
    if fusion is None:
        return node.target(*args, **kwargs)
    with backstage():
        return fusion.add(node, args, kwargs)


def compile_graph(wrapper: object, module: fx.GraphModule, example_inputs: list, **options: object) -> Callable:
    from torch._decomp import get_decompositions
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    run.counts["graphs compiled"] += 1
    backend = aot_autograd(
        fw_compiler=interpreter,
        bw_compiler=interpreter,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED.split()]),
    )
    # That way of replaying random numbers needs CUDA's own generators.
    with config.patch(graphsafe_rng_functionalization=False):
        return backend(module, example_inputs)


def install() -> None:
    torch._TorchCompileInductorWrapper.__call__ = compile_graph
