"""Shows on the host, with a few random numbers, whether a model's code and a fused function are the same function."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from colo_plugin.ops.compiled import Kernel

Function = Callable[..., Any]
ResultDtypes = dict[tuple[torch.dtype, torch.dtype], torch.dtype]  # by the dtypes of the input and the other operand
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
TOLERANCE = 2e-5
_SETTINGS = (bool, int, float, str, type(None), torch.dtype)
_MODULE_STATE = frozenset(dir(nn.Module()))


@contextmanager
def probing() -> Iterator[None]:
    """Nothing is compiled in here, and the script's random state stays as it is."""
    compiles, Kernel.compiles = Kernel.compiles, False
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(0)
            with torch.enable_grad():
                yield
    finally:
        Kernel.compiles = compiles


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32, device="cpu")


def rows_of_all_sizes(*shape: int) -> torch.Tensor:
    """Small rows show an epsilon, and large ones a clamp."""
    x = noise(*shape)
    sizes = torch.logspace(-5, 3, x.shape[:-1].numel(), dtype=x.dtype, device=x.device)
    return x * sizes.view(*shape[:-1], 1)


def observe(function: Function, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """The results and the inputs' gradients, or `None` if the function does not take these inputs or changes them."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    try:
        result = function(*leaves)
        outputs = list(result) if type(result) is tuple else [result]
        generator = torch.Generator().manual_seed(0)
        slopes = [torch.randn(y.shape, generator=generator, dtype=y.dtype, device="cpu") for y in outputs]
        grads = torch.autograd.grad(outputs, leaves, slopes)
    except Exception:  # a model's own code may raise anything
        return None
    return [*(y.detach() for y in outputs), *grads]


def agree(got: list[torch.Tensor] | None, want: list[torch.Tensor] | None) -> bool:
    """Row by row, so that large rows hide no fault in small ones."""
    if got is None or want is None or [x.shape for x in got] != [x.shape for x in want]:
        return False
    pairs = zip(got, want, strict=True)
    return all(bool(((x - y).norm(dim=-1) <= TOLERANCE * y.norm(dim=-1) + 1e-12).all()) for x, y in pairs)


def result_dtypes(run: Callable[[torch.dtype, torch.dtype], torch.Tensor]) -> ResultDtypes:
    """Families differ in where they cast back. A pair of dtypes that the code refuses is left out."""
    found = {}
    for pair in itertools.product(FLOATS, FLOATS):
        try:
            found[pair] = run(*pair).dtype
        except Exception:
            continue
    return found


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    """What its forward may depend on, in the instance or its classes, beside weights and children."""
    owners = (*(kind for kind in reversed(type(module).__mro__) if kind not in nn.Module.__mro__), module)
    attributes = (pair for owner in owners for pair in vars(owner).items())
    return {name: v for name, v in attributes if name not in _MODULE_STATE and not name.startswith(("__", "_is_hf_"))}


def _is_setting(value: Any) -> bool:
    return all(map(_is_setting, value)) if isinstance(value, tuple) else isinstance(value, _SETTINGS)


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that cannot change in place."""
    return {name: value for name, value in _attributes_of(module).items() if _is_setting(value)}


def kind_of(module: nn.Module) -> Hashable:
    """Modules of one kind compute the same function of their weights and children."""
    children = ((name, kind_of(child)) for name, child in module.named_children())
    own = ((name, value if _is_setting(value) else id(value)) for name, value in _attributes_of(module).items())
    shapes = ((name, p is not None and p.shape) for name, p in module._parameters.items())
    return (type(module), *own, *shapes, *children)


class Witness:
    """Tells whether a module is still the one that was probed. A script may patch its class, or change a setting."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.forward = type(module).forward
        names = (name for name, v in _attributes_of(module).items() if _is_setting(v) or inspect.isfunction(v))
        self.attributes = {name: getattr(module, name) for name in names}

    def holds(self) -> bool:
        module = self.module
        for name, old in self.attributes.items():
            new = getattr(module, name, module)
            if new is not old and (type(new) is not type(old) or new != old):
                return False
        return type(module).forward is self.forward and not module._buffers


class _Unreadable:
    def __bool__(self) -> NoReturn:
        raise TypeError("the forward reads what may change unseen")

    def __eq__(self, other: object) -> bool:
        return bool(self)


def unwatched_members(module: nn.Module) -> dict[str, Any]:
    """Members that fail a forward which reads what no `Witness` follows: a tensor, a list, or a missing attribute."""
    attributes = _attributes_of(module).items()
    names = [name for name, value in attributes if not (_is_setting(value) or hasattr(value, "__get__"))]
    return dict.fromkeys([*names, "_modules"], _Unreadable())  # torch looks there for what is missing


def call_stand_in(module: nn.Module, members: dict[str, Any], *args: Any) -> Any:
    """Run the class's forward on a copy that has `members` for weights and children. It raises if that keeps state."""
    twin = object.__new__(type(module))
    attributes = vars(twin)
    attributes.update({name: copy.copy(v) if type(v) in (list, dict, set) else v for name, v in vars(module).items()})
    attributes.update(_parameters={}, _modules={}, _buffers={})
    attributes.update(members)
    before = _state(attributes)
    output = type(module).forward(twin, *args)
    if _state(attributes) != before:
        raise RuntimeError("the forward changes its module")
    return output


def _state(attributes: dict[str, Any]) -> dict[str, tuple[int, int]]:
    return {name: (id(v), len(v) if type(v) in (list, dict, set) else 0) for name, v in attributes.items()}
