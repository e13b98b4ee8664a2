"""Short runs of a newly sharded model, which choose its fast paths and refuse what would be wrong."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch

from colo_plugin.comm.group import CommunicationError
from colo_plugin.config import refuse
from colo_plugin.pipeline.stage import Unwind
from colo_plugin.tensor_parallel.probe import choose_modes, is_close
from colo_plugin.tensor_parallel.region import first_tensor
from colo_plugin.tensor_parallel.sequence import SequenceParallel

if TYPE_CHECKING:
    from colo_plugin.engine.model import ShardedModel

TOKENS_A_RANK = 4


@contextmanager
def _probing(model: ShardedModel) -> Iterator[dict[str, Any]]:
    """Gives sample inputs, and leaves no trace in the model's mode or the random state."""
    scope, modes = model.engine.scope, {module: module.training for module in model.root.modules()}
    assert model.anatomy.sample is not None
    devices = [scope.device] if scope.device.type == "cuda" else []
    autocast = torch.autocast(scope.device.type, model.probe_dtype, enabled=model.probe_dtype is not None)
    with torch.random.fork_rng(devices), scope.setting(is_probing=True), torch.no_grad(), autocast:
        try:
            for module in modes:
                module.training = False
            yield model.anatomy.sample(TOKENS_A_RANK * max(scope.tp.size, 2), scope.device)
        finally:
            for module, is_training in modes.items():
                module.training = is_training


def read_before_layers(model: ShardedModel) -> set[int]:
    """The ids of the parameters that are used before the first layer. No weight has a home yet, so this is cheap."""
    names: set[str] = set()

    def stop(*_: Any) -> None:
        raise Unwind

    with (
        _probing(model) as inputs,
        model.engine.scope.setting(is_in_forward=True, on_absent=names.add),
        model.anatomy.layers[0].register_forward_pre_hook(stop),
        suppress(Unwind, Exception),  # the probe of the whole pipeline then reports it
    ):
        model.root(**inputs)
    return {id(weight.original) for weight in model.weights if weight.name in names}


def _attempt(model: ShardedModel, with_graph: bool) -> torch.Tensor | str:
    """The model's first output, or on every rank the reason why it failed on any."""
    output, reason = torch.empty(0), ""
    try:
        with _probing(model) as inputs, torch.set_grad_enabled(with_graph):
            output = first_tensor(model.root(**inputs))
    except (CommunicationError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = str(error) or type(error).__name__
    return min(filter(None, model.engine.topology.world.collect(reason, "the probe")), key=len, default=output)


def verify(model: ShardedModel) -> None:
    engine, anatomy = model.engine, model.anatomy
    if anatomy.sample is None or engine.topology.replica.size == 1:
        if engine.settings.sequence_parallel and engine.settings.tp > 1:
            refuse(["sequence_parallel needs a transformers model that reads tokens. Remove the setting."])
        return
    with engine.scope.setting(is_dry=True):
        if engine.autocast_dtype and isinstance(_attempt(model, with_graph=False), str):
            model.probe_dtype = engine.autocast_dtype  # flash attention rejects float32
    if engine.pipeline:
        output = _attempt(model, with_graph=False)
        if isinstance(output, str) or output.isnan().any():
            cause = output if isinstance(output, str) else "Its output depends on layers of several stages at once."
            refuse([f"This model cannot be cut into pipeline stages. {cause} Use tp_degree or zero_stage=3 instead."])
    runs = [[anatomy.layers[i] for i in model.cut.layers_of(p)] for p in model.cut.parts_of(engine.topology.pp.index)]
    if engine.settings.tp > 1:
        watched = [layer for run in (runs if engine.pipeline else anatomy.stacks.values()) for layer in run]
        choose_modes(
            model.regions, watched, engine.scope, engine.topology.world,
            lambda with_graph: not isinstance(_attempt(model, with_graph), str),
        )  # fmt: skip
    if engine.settings.sequence_parallel and engine.settings.tp > 1:
        _split_sequences(model, runs)


def _split_sequences(model: ShardedModel, runs: list[list[torch.nn.Module]]) -> None:
    scope = model.engine.scope
    cause: torch.Tensor | str = "It is an encoder-decoder, or has no list of layers."
    if model.anatomy.layers and not model.anatomy.is_encoder_decoder:
        want = _attempt(model, with_graph=False)
        model.stage_patches.undo()  # stages hand on whole sequences, so their wrappers go outermost
        SequenceParallel(runs, model.regions, scope, model.patches)
        model.wrap_stages()
        with scope.setting(is_dry=True):
            cause = _attempt(model, with_graph=True)
        cause = cause if isinstance(cause, str) else _attempt(model, with_graph=True)
        if not isinstance(cause, str) and not isinstance(want, str):
            with torch.no_grad():
                is_wrong = not is_close(cause, want)
            if not any(model.engine.topology.world.largest([is_wrong], "the probe")):
                return
            cause = "Its layers mix tokens outside their attention and MLP blocks."
    refuse([f"sequence_parallel does not fit this model. {cause} Remove the setting."])
