"""One way to compile, and the graphs that all its layers share."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import exc

from colo_plugin.comm.group import world_rank
from colo_plugin.compiled.disguise import Untraceable, check_graph
from colo_plugin.compiled.requests import Request
from colo_plugin.config import refuse
from colo_plugin.params.slots import Forward

logger = logging.getLogger("colo_plugin")
# Each of these doubles the graphs: training or not, a mask or none, a second length, one row or more, a frozen input.
MOST_GRAPHS = 64
_DYNAMO_SETTINGS = {
    "recompile_limit": MOST_GRAPHS,
    # The `kernels` package sets a global inside each attention block.
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
}
_TRACING_ERRORS = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)


def _run_layer(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise Untraceable("dynamo is turned off")
    return forward(*args, **kwargs)


class Backend:
    """Compiles a layer whole, or not at all: a fragment would have to trace the plugin's own Python."""

    def __init__(self, request: Request, keeps_order: bool) -> None:
        self.request = request
        self.compiler = _adapted(request.compiler, keeps_order)
        self.failures: set[Hashable] = set()  # the kinds of layer and pass that cannot be traced
        self.reasons: set[str] = set()
        self.num_graphs = 0
        # Checkpointing outside a graph must recompute with the graph that ran forward, and not with a newer one.
        eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        # Dynamo keeps graphs, and counts them, by code object. So each model gets its own.
        function = FunctionType(_run_layer.__code__.replace(), globals())
        self.compiled = torch.compile(function, backend=self._compile, fullgraph=True, dynamic=request.compiler.dynamic)
        self.apply_settings: Callable[[], Callable[[], None]] = torch._dynamo.config._make_closure_patcher(
            **_DYNAMO_SETTINGS
        )

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        check_graph(graph, inputs)
        self.num_graphs += 1
        return self.compiler(graph, inputs)

    def run(self, kind: Hashable, *arguments: Any) -> Any:
        """It raises `Untraceable` before any of the layer has run."""
        restore_settings = self.apply_settings()
        try:
            return self.compiled(*arguments)
        except _TRACING_ERRORS as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(error, exc.BackendCompilerFailed) and not isinstance(cause, Untraceable):
                raise
            self.failures.add(kind)
            raise Untraceable(_describe(cause)) from error
        finally:
            restore_settings()

    def report(self, layer: torch.nn.Module, reason: str) -> None:
        message = f"{type(layer).__name__} runs uncompiled, since {reason}."
        if self.request.is_strict:
            refuse([f"{message} Remove fullgraph=True to allow that."])
        if message not in self.reasons and (not self.reasons or not world_rank()):
            logger.warning(f"[colo] {message}")
        self.reasons.add(message)


def _describe(error: BaseException) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    if isinstance(error, exc.FailOnRecompileLimitHit):
        return f"it has needed {MOST_GRAPHS} graphs already (TORCH_LOGS=recompiles says why)"
    first_line = str(error).strip().partition("\n")[0]
    place = next(
        (f" at {each.filename}:{each.lineno}" for each in reversed(getattr(error, "real_stack", None) or [])), ""
    )
    return f"dynamo cannot trace it whole ({first_line}{place})"


def _adapted(compiler: Any, keeps_order: bool) -> Any:
    """A CUDA graph would replay the operators' kernels without their Python, and so with another layer's weights."""
    if compiler.compiler_name == "cudagraphs":
        refuse(["The cudagraphs backend cannot replay the plugin's layers. Use the inductor backend."])
    if compiler.compiler_name != "inductor":
        return compiler
    if compiler.config.get("triton.cudagraphs") and not world_rank():
        logger.warning("[colo] Layers are compiled without CUDA graphs. The rest of the compile mode applies.")
    compiler = copy.copy(compiler)
    compiler.config = compiler.config | {"triton.cudagraphs": False}
    if keeps_order:  # the tp ranks' sizes may differ, and their collectives must not
        compiler.config["reorder_for_peak_memory"] = False
    return compiler
