"""Finds where a script has asked for `torch.compile`, and takes torch's wrappers off again.

They would trace the plugin's gathers and hooks, and put `_orig_mod` in the names of weights.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo import OptimizedModule


class Request(NamedTuple):
    """`compiler` is torch's own object for a backend with its mode, options and `dynamic`."""

    compiler: Any
    is_strict: bool = False  # `fullgraph=True`


_REQUESTS: weakref.WeakKeyDictionary[nn.Module, Request] = weakref.WeakKeyDictionary()


def request_for(module: nn.Module) -> Request | None:
    return _REQUESTS.get(module)


def request_from(*args: Any, **options: Any) -> Request | None:
    """With the arguments of `torch.compile`, which checks them."""
    return _request_of(torch.compile(lambda: None, *args, **options))


def request_of_callback(callback: Any, is_strict: bool = False) -> Request | None:
    """`callback` is what dynamo gives each new frame to."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return Request(callback, is_strict) if hasattr(callback, "compiler_name") else None


def _request_of(function: Any) -> Request | None:
    if not (inspect.isfunction(function) and function.__code__.co_name == "compile_wrapper"):
        return None
    context = inspect.getclosurevars(function).nonlocals["self"]
    return request_of_callback(context.callback, context.fullgraph)


def note(module: nn.Module, request: Request | None) -> None:
    if request is not None:
        _REQUESTS[module] = request


def unwrapped(module: Any) -> Any:
    """The module within `torch.compile(module)`."""
    while isinstance(module, OptimizedModule):
        context, module = module.dynamo_ctx, module._orig_mod
        note(module, request_of_callback(context.callback, context.fullgraph))
    return module


def take_over(modules: Iterable[nn.Module]) -> bool:
    """Returns whether any of these, or a child, was compiled."""
    is_found = False
    for module in modules:
        attributes = vars(module)
        if attributes.get("_compiled_call_impl") is not None:
            note(module, _request_of(attributes.pop("_compiled_call_impl")))
            is_found = True
        if type(attributes.get("forward")) is FunctionType and (request := _request_of(attributes["forward"])):
            note(module, request)
            _restore_forward(module, attributes["forward"].__wrapped__)
            is_found = True
        for name, child in attributes["_modules"].items():
            if isinstance(child, OptimizedModule):
                attributes["_modules"][name] = unwrapped(child)
                is_found = True
    return is_found


def _restore_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    if inspect.isfunction(forward) and forward.__code__.co_filename == torch._dynamo.external_utils.__file__:
        forward = forward.__wrapped__  # type: ignore[attr-defined]
    del module.forward
    if forward != module.forward:
        module.forward = forward


def plain(model: Any) -> Any:
    """The model, with none of torch's compiled wrappers around or within it."""
    model = unwrapped(model)
    take_over(model.modules())
    return model
