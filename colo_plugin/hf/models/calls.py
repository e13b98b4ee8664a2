"""What a call of a model may be given. A script's wrapper takes only what its `forward` names."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def takes(module: nn.Module, name: str) -> bool:
    """By name or through `**kwargs`."""
    parameters = inspect.signature(type(module).forward).parameters.values()
    return any(parameter.name == name or parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def is_the_librarys(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) or type(module).__module__.startswith("peft.")


def names_cache(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and "use_cache" in inspect.signature(type(module).forward).parameters


def without_cache(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook."""
    positional = list(inspect.signature(type(module).forward).parameters)[1 : 1 + len(args)]
    if "use_cache" in positional:
        return tuple(False if name == "use_cache" else x for name, x in zip(positional, args, strict=True)), kwargs
    return args, kwargs | {"use_cache": False}
