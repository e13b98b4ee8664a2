"""Runs a model's layers compiled, wherever the script has asked for it.

A layer's boundary stays outside its graph: the pipeline's stubs, ZeRO's gathers and reductions, and its own hooks.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame

from colo_plugin.compiled import requests
from colo_plugin.compiled.backend import Backend
from colo_plugin.compiled.disguise import Disguise, Untraceable
from colo_plugin.compiled.hooks import InnerHooks, has_global_hooks
from colo_plugin.compiled.requests import Request
from colo_plugin.compiled.substitutes import Substitutes
from colo_plugin.params.pass_state import PassContext, is_in_autograd
from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.params.structure import ModelStructure, lineage

_ATTRIBUTE = "_colo_compiler"
CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past", "cache_params")


class ModelCompiler:
    """Knows which of one model's layers are compiled, and how. Until one is, it only watches for the script to ask."""

    def __init__(
        self, structure: ModelStructure, substitutes: Callable[[], Substitutes], context: PassContext, patches: Patches
    ) -> None:
        self.structure = structure
        self.modules = list(structure.modules.values())
        self.make_substitutes = substitutes
        self.context = context
        self.patches = patches
        self.default: Request | None = None  # the Accelerator's
        self.backends: list[Backend] = []
        self.layers: dict[nn.Module, _Layer] = {}
        self.are_hooks_known = False  # in this pass
        self.fallbacks: set[str] = set()  # the causes that the tp ranks have met on

    def install(self) -> None:
        """Call it last, so that dynamo meets these wrappers before any other."""
        self.patches.set(self.structure.root, _ATTRIBUTE, self)
        for module in self.modules:
            self.patches.set(module, "compile", partial(self._ask, module))
        for name in self.structure.above_layers:
            module = self.structure.modules[name]
            self.patches.wrap(module, "_call_impl", partial(_call_model, self, module))
        self.assign()

    @property
    def is_on(self) -> bool:
        return any(layer.backend for layer in self.layers.values())

    def set_default(self, request: Request | None) -> None:
        self.default = request
        self.assign()

    def _ask(self, module: nn.Module, /, *args: Any, **options: Any) -> None:
        requests.note(module, requests.request_from(*args, **options))
        self.assign()

    def assign(self) -> None:
        """A layer follows its own request, or else one for a part of it, or else the nearest one above it."""
        for name, stack in self.structure.stacks.items():
            above = [stack, *(self.structure.modules[each] for each in reversed(lineage(name)))]
            for layer in stack:
                request = next(filter(None, map(requests.request_for, (*layer.modules(), *above))), self.default)
                if request and layer not in self.layers:
                    self.layers[layer] = _Layer(layer, self)
                    wrap_forward(layer, Slot.COMPILE, self.layers[layer].run, self.patches)
                if layer in self.layers:
                    self.layers[layer].backend = self._backend_for(request) if request else None

    def _backend_for(self, request: Request) -> Backend:
        if not any(backend.request == request for backend in self.backends):
            self.backends.append(Backend(request, keeps_order=self.context.tp.size > 1))
        return next(backend for backend in self.backends if backend.request == request)

    def before_call(self, module: nn.Module, callback: Any) -> None:
        """`callback` is dynamo's, if the call comes from compiled code."""
        if not is_in_autograd():
            self.are_hooks_known = False
        is_new = bool(callback) and requests.request_for(module) is None
        if is_new:
            requests.note(module, requests.request_of_callback(callback))
        if (not self.context.is_running and requests.take_over(self.modules)) or is_new:
            self.assign()

    def find_hooks(self) -> None:
        """Once a pass. Compiled and uncompiled layers order their collectives differently, so the tp ranks agree."""
        self.are_hooks_known = True
        wanted, is_global = self.structure.recorded(), has_global_hooks()
        for layer in self.layers.values():
            layer.hooks.update(wanted)
        flags = [is_global or layer.hooks.is_watched for layer in self.layers.values()]
        agreed = self.context.tp.all_reduce_max(flags, "the compiled layers' hooks")
        for layer, flag in zip(self.layers.values(), agreed, strict=True):
            layer.hooks.is_watched = bool(flag)

    def agree_on_fallback(self, cause: str) -> None:
        """If only some tp ranks cannot trace a layer, the others are running it already. So all fail, on the host."""
        if cause not in self.fallbacks:
            self.fallbacks.add(cause)
            self.context.tp.require_all("a layer that cannot be compiled")

    @cached_property
    def substitutes(self) -> Substitutes:
        return self.make_substitutes()


@torch._dynamo.decorators.skip
def _call_model(compiler: ModelCompiler, module: nn.Module, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo stops here. What the script compiled around the model then applies to its layers."""
    callback = eval_frame.set_eval_frame(None)
    try:
        compiler.before_call(module, callback)
        return call(*args, **kwargs)
    finally:
        eval_frame.set_eval_frame(callback)


def compiler_of(model: nn.Module) -> ModelCompiler:
    return vars(model)[_ATTRIBUTE]


class _Layer:
    """Decides for each call whether one layer runs compiled."""

    def __init__(self, module: nn.Module, compiler: ModelCompiler) -> None:
        self.module = module
        self.compiler = compiler
        self.backend: Backend | None = None
        self.disguise: Disguise | None = None
        members = list(module.modules())
        self.kind = hash(tuple(map(type, members)))
        self.hooks = InnerHooks(members[1:])

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        backend, context = self.backend, self.compiler.context
        kind = (self.kind, self.module.training, torch.is_grad_enabled())
        if backend is None or kind in backend.failures or context.state.is_probing or not context.is_running:
            return forward(*args, **kwargs)
        if _has_cache(args, kwargs):  # its layer numbers would give each layer a graph of its own
            if torch.is_grad_enabled():
                backend.report(self.module, "it is given a KV cache. Pass use_cache=False")
            return forward(*args, **kwargs)
        try:
            return self._run_compiled(backend, kind, args, kwargs)
        except Untraceable as error:
            self.compiler.agree_on_fallback(str(error))
            backend.report(self.module, str(error))
        return forward(*args, **kwargs)

    def _run_compiled(self, backend: Backend, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, compiler = self.module, self.compiler
        if compiler.context.tokens:
            raise Untraceable("cp_degree splits its tokens")
        if not compiler.are_hooks_known and not is_in_autograd():
            compiler.find_hooks()
        if self.hooks.is_watched:
            raise Untraceable("a module within it has a hook")
        if self.disguise is None or not self.disguise.is_current(self.hooks.collectors):
            self.disguise = Disguise(module, compiler.substitutes, self.hooks.collectors)
        return self.disguise.call(partial(backend.run, kind), args, kwargs)


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    is_named = any(kwargs.get(name) is not None for name in CACHE_ARGUMENTS)
    return is_named or any(hasattr(value, "get_seq_length") for value in args[1:])
