"""TRL copies the policy's weights to vLLM and into the reference model. Both get whole tensors, one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.state import PartialState
from torch import nn

from colo_plugin.engine.gathering import gathered
from colo_plugin.hf.session import Session
from colo_plugin.ops.four_bit import Dequantizer
from colo_plugin.params.four_bit import CODES, FORMAT, FourBitFormat
from colo_plugin.params.patches import Patches
from colo_plugin.tensor.layout import whole_block

NamedTensors = Iterator[tuple[str, torch.Tensor]]


class SyncsWholeWeights:
    """The part of the Trainer's mixin that meets TRL's objects as its constructor makes them."""

    colo: Session

    @property
    def vllm_generation(self) -> Any:
        if "vllm_generation" not in vars(self):
            raise AttributeError("vllm_generation")
        return vars(self)["vllm_generation"]

    @vllm_generation.setter
    def vllm_generation(self, generation: Any) -> None:
        vars(self)["vllm_generation"] = generation
        if hasattr(generation, "_dist"):  # a script may put its own client here
            _send_whole_weights(generation, self.colo)

    def add_callback(self, callback: Any) -> None:
        if any(kind.__name__ == "SyncRefModelCallback" for kind in type(callback).__mro__):
            Patches().wrap(callback, "sync_target_model", _mix_into_reference)
        super().add_callback(callback)  # type: ignore[misc]


def _send_whole_weights(generation: Any, session: Session) -> None:
    weights = _WholeWeights(generation.model, session)
    patches = Patches()  # they last as long as the Trainer
    patches.set(generation._dist, "gather_params", weights.gather)
    patches.wrap(generation, "_iter_named_params", weights.iterate)
    patches.wrap(generation, "_init_weight_transfer_engine", partial(_counting_ranks, generation))
    patches.wrap(generation, "sync_weights", partial(_saving_alone, generation.model))


class _WholeWeights:
    """TRL walks the parameters and asks `gather` for each, with its adapters, as it does under DeepSpeed's ZeRO-3.

    A 4-bit weight is held in several parts, so TRL is shown one placeholder, which `gather` fills with the matrix.
    """

    def __init__(self, model: nn.Module, session: Session) -> None:
        self.model = model
        self.session = session
        self._four_bit: dict[torch.Tensor, tuple[FourBitFormat, dict[str, torch.Tensor]]] = {}  # by placeholder

    def iterate(self, named_tensors: Callable[[], NamedTensors]) -> NamedTensors:
        with Patches() as patches:
            patches.on_undo(self._four_bit.clear)
            for module in self.model.modules():
                if format := vars(module).get(FORMAT):
                    others: dict[str, Any] = dict(module._parameters.items())
                    placeholder = nn.Parameter(torch.empty(0, device=self.session.device), requires_grad=False)
                    self._four_bit[placeholder] = format, {part: others.pop(part) for part in format.part_shapes}
                    patches.set(module, "_parameters", {CODES: placeholder} | others)
            for name, tensor in named_tensors():
                yield name, tensor.to(self.session.device)  # `gathered` uses the host when the device is nearly full

    @contextmanager
    def gather(self, parameters: Iterable[torch.Tensor]) -> Iterator[None]:
        parameters = list(parameters)
        four_bit = {each: self._four_bit[each] for each in parameters if each in self._four_bit}
        parameters += [part for _, parts in four_bit.values() for part in parts.values()]
        engine = self.session.engine
        is_whole = engine is None or (engine.holds_whole_weights and not engine.store.offloads)
        with nullcontext() if is_whole else gathered(parameters):
            for placeholder, (format, parts) in four_bit.items():
                placeholder.data = _dequantized(format, parts, self.session.device)
            yield
            for placeholder in four_bit:
                placeholder.data = placeholder.new_empty(0)


def _dequantized(format: FourBitFormat, parts: dict[str, torch.Tensor], device: torch.device) -> torch.Tensor:
    rows, columns = whole_block(format.shape)
    return Dequantizer(format, rows, columns, device)(lambda part: parts[part].detach().to(device), format.dtype)


def _counting_ranks(generation: Any, connect: Callable[[], Any]) -> Any:
    """vLLM sends from the rank with index 0, which would otherwise be every rank of the first replica."""
    with Patches() as patches:
        patches.set(generation, "accelerator", PartialState())
        return connect()


def _saving_alone(model: nn.Module, sync: Callable[[], None]) -> None:
    """For a server that takes adapters, the main process saves those that it has gathered, with peft's own method."""
    with Patches() as patches:
        if stock := getattr(vars(model).get("save_pretrained"), "__wrapped__", None):
            patches.set(model, "save_pretrained", stock)
        sync()


def _mix_into_reference(mix: Callable[..., None], model: nn.Module, reference: nn.Module, alpha: float) -> None:
    """A frozen model's chunks may be cut otherwise than the policy's, so their shards do not line up."""
    for source, target in zip(model.parameters(), reference.parameters(), strict=True):
        with gathered([source, target]):
            mix(nn.ParameterList([source]), nn.ParameterList([target]), alpha)
