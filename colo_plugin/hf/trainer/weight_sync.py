"""TRL copies the policy's weights to vLLM and into the reference model. Both get whole tensors, one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.state import PartialState
from torch import nn

from colo_plugin.engine.gathering import gathered
from colo_plugin.hf.session import Session
from colo_plugin.params.patches import Patches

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
    """TRL asks `gather_params` for each weight, with its adapters, as it does under DeepSpeed's ZeRO-3."""
    patches = Patches()  # they last as long as the Trainer
    patches.set(generation._dist, "gather_params", partial(_whole, session))
    patches.wrap(generation, "_iter_named_params", partial(_on_device, session.device))
    patches.wrap(generation, "_init_weight_transfer_engine", partial(_counting_ranks, generation))
    patches.wrap(generation, "sync_weights", partial(_saving_alone, generation.model))


def _whole(session: Session, parameters: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
    engine = session.engine
    if engine is None or (engine.holds_whole_weights and not engine.store.offloads):
        return nullcontext()
    return gathered(parameters)


def _on_device(device: torch.device, iterate: Callable[[], NamedTensors]) -> NamedTensors:
    """`gathered` leaves a tensor on the host when the device is nearly full, and NCCL cannot send it from there."""
    for name, tensor in iterate():
        yield name, tensor.to(device)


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
