"""Small pure functions, compiled once for all lengths.

They run with no graph, inside autograd functions that have a backward of their own. So what a layer saves is the same
in every grad mode, and whether or not the compiler works.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Hashable
from functools import cache
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch.utils._python_dispatch import is_in_any_mode_without_ignore_compile_internals

from colo_plugin.ops.replay import Recorder, Replay, signature_of
from colo_plugin.tensor.deferred import realize

logger = logging.getLogger("colo_plugin")
MOST_VARIANTS = 64
MOST_REPLAYS = 256
# Below this many elements, as in decoding, a compiled call saves the host little and the device nothing.
WORTH_COMPILING = 2**18
_OPTIONS = {
    "deterministic": True,  # tp ranks repeat each other's work, and must round alike
    "compile_threads": 1,  # a pool of workers for each rank takes longer to start than these take to compile
    "triton.cudagraphs": False,  # whatever the script's default, or one layer's call would overwrite another's result
}
_numbers = itertools.count()


class Kernel:
    """A function of tensors and constants. `lengths` names, for each leading argument, the dims that vary by batch.

    Dtypes, widths and constants pick a variant. Each has its own code object, and so its own share of dynamo's limit.
    """

    compiles: ClassVar[bool] = True  # until the compiler fails in this process
    smallest: ClassVar[int] = WORTH_COMPILING

    def __init__(self, function: Callable[..., Any], *lengths: tuple[int, ...]) -> None:
        self.function = function
        self.lengths = lengths
        self.variants: dict[Hashable, Callable[..., Any]] = {}
        self.replays: dict[Hashable, Replay] = {}

    def __call__(self, *args: Any) -> Any:
        if not _should_compile(args):
            return self.function(*args)
        plain = [
            realize(x).detach() if isinstance(x, torch.Tensor) and type(x) is not torch.Tensor else x for x in args
        ]
        signature = signature_of(plain)
        if replay := self.replays.get(signature):
            return replay(plain)
        return self._call_through_dynamo(plain, signature)

    def _call_through_dynamo(self, args: list[Any], signature: Hashable) -> Any:
        inputs = []
        key = []
        for value, dims in itertools.zip_longest(args, self.lengths, fillvalue=()):
            if isinstance(value, torch.Tensor):
                value = value.detach()  # or dynamo would guard on its base and `requires_grad`
                shape = list(value.shape)
                for dim in dims:
                    if shape[dim] > 1:  # dynamo specialises on 0 and 1
                        shape[dim] = -1
                        torch._dynamo.maybe_mark_dynamic(value, dim)
                key.append((value.dtype, *shape))
            else:
                key.append(value)
            inputs.append(value)
        try:
            result = self._variant(tuple(key))(*inputs)
        except torch.OutOfMemoryError:
            raise
        except FailOnRecompileLimitHit:
            self.variants[tuple(key)] = self.function
            return self.function(*inputs)
        except Exception as error:
            result = self.function(*inputs)  # it raises if the fault is the caller's
            Kernel.compiles = False
            warn_of_failure(describe_failure(error))
            return result
        if replay := _recorder().take_replay(inputs, result):
            if len(self.replays) == MOST_REPLAYS:
                self.replays.clear()
            self.replays[signature] = replay
        return result

    def _variant(self, key: Hashable) -> Callable[..., Any]:
        if key not in self.variants:
            if len(self.variants) == MOST_VARIANTS:
                return self.function
            self.variants[key] = _compile(self.function)
        return self.variants[key]


def _should_compile(args: tuple[Any, ...]) -> bool:
    """Nothing here depends on earlier calls, so tp ranks, and a layer and its recomputation, round alike."""
    # Grad mode is on only for second derivatives. Most dispatch modes have to see each operation.
    if not Kernel.compiles or torch.is_grad_enabled() or is_in_any_mode_without_ignore_compile_internals():
        return False
    return any(isinstance(value, torch.Tensor) and value.numel() >= Kernel.smallest for value in args)


@cache
def _recorder() -> Recorder:
    return Recorder(_OPTIONS)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamo remembers by a function's name which sizes have changed, and would make the widths dynamic too.
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return torch.compile(FunctionType(code, function.__globals__), fullgraph=True, backend=_recorder())


def _increment(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def compiler_problem(device: torch.device) -> str | None:
    """Why nothing can be compiled for this device, if so."""
    try:
        if Kernel.compiles:
            with torch.no_grad():
                torch.compile(_increment, options=dict(_OPTIONS))(torch.zeros(2, device=device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return describe_failure(error)
    return None


def describe_failure(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def warn_of_failure(cause: str) -> None:
    logger.warning(
        f"[colo] The fused kernels could not be compiled ({cause}), so training goes on without them, and slower. "
        "torch.compile needs a C++ compiler, and Triton on a GPU. Set fused_kernels=False to skip the attempt."
    )
