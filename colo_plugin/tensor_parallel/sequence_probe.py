"""Proves, one layer at a time, that a model gives the same values with its tokens split."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from colo_plugin.ops.sequence import own_tokens
from colo_plugin.params.patches import Patches
from colo_plugin.params.prober import Failure, Prober, first_tensor
from colo_plugin.params.rng import RngFork
from colo_plugin.params.slots import Forward, Slot, wrap_forward
from colo_plugin.tensor_parallel.hooks import is_watched
from colo_plugin.tensor_parallel.leaks import LeakTracer
from colo_plugin.tensor_parallel.precision import COARSE_TOLERANCE, TOLERANCE, fresh, in_float32, is_close
from colo_plugin.tensor_parallel.probe import attempt
from colo_plugin.tensor_parallel.region import Region
from colo_plugin.tensor_parallel.sequence import Runs, SequenceParallel, change_input, change_output

logger = logging.getLogger("colo_plugin")
_ABOUT = "the sequence-parallel probe"


def find_runs(stages: Runs, regions: Sequence[Region], prober: Prober) -> Runs | str:
    """The runs of this rank's layers over which the tokens can stay split, or on every rank the reason against it."""
    if not prober.structure.layers or prober.structure.is_encoder_decoder:
        return "It is an encoder-decoder, or has no list of layers."
    layers = [layer for stage in stages for layer in stage]
    splitter = SequenceParallel(regions, prober.context)
    trials = _LayerTrials(prober, splitter)
    with Patches() as patches:
        splitter.install([[layer] for layer in layers], patches)
        if prober.world.any(is_watched(splitter.shows_shards), _ABOUT):
            if not prober.world.index:
                logger.warning("[colo] A module hook watches the layers, so sequence_parallel keeps whole sequences.")
            return []
        for layer in layers:
            wrap_forward(layer, Slot.PROBE, partial(trials.run, layer), patches)
        want = prober.run(is_training=True)
    if isinstance(want, Failure):
        return want.reason
    if prober.world.any(trials.has_failed, _ABOUT):
        return "Its layers mix tokens outside their attention and MLP blocks."
    if prober.world.any(trials.has_leaked, _ABOUT):
        return "Its layers keep a loss or a statistic that they would compute from one rank's tokens."
    runs: list[list[nn.Module]] = []
    for stage in stages:
        for index, layer in enumerate(stage):
            if index == 0 or trials.fed_by.get(layer) is not stage[index - 1]:
                runs.append([])
            runs[-1].append(layer)
    if _reads_between_layers(runs, trials, want, prober):
        return "It reads the tokens between its layers."
    with Patches() as patches, prober.context.using(is_dry=True):
        splitter.install(runs, patches)
        output = prober.run(is_training=True, with_graph=True)
    return output.reason if isinstance(output, Failure) else runs


class _LayerTrials:
    """One pass on whole sequences, which also runs each layer on split ones, and records what goes in and out."""

    def __init__(self, prober: Prober, splitter: SequenceParallel) -> None:
        self.prober = prober
        self.splitter = splitter
        self.context = prober.context
        self.has_failed = False
        self.has_leaked = False
        self.inputs: dict[nn.Module, torch.Tensor] = {}
        self.outputs: dict[nn.Module, torch.Tensor] = {}
        self.fed_by: dict[nn.Module, nn.Module] = {}  # where the model hands an output on untouched
        self.latest: tuple[nn.Module, torch.Tensor, int] | None = None

    def run(self, layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        if self.latest and hidden is self.latest[1] and hidden._version == self.latest[2]:
            self.fed_by[layer] = self.latest[0]
        self.inputs[layer] = hidden.clone()
        with self.prober.unrecorded():
            self.has_failed |= not self._agrees(layer, forward, args, kwargs)
        self.has_leaked |= bool(attempt(lambda: self._leaks(layer, forward, args, kwargs)))
        output = forward(*args, **kwargs)
        hidden = first_tensor(output)
        self.outputs[layer] = hidden.clone()
        self.latest = (layer, hidden, hidden._version)
        return output

    def _leaks(self, layer: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        def run(*args: Any, **kwargs: Any) -> None:
            with self.prober.unrecorded():
                forward(*args, **kwargs)

        tracer = LeakTracer()
        # On whole sequences and with no collective, so a crash on one rank strands no other.
        with Patches() as patches, torch.enable_grad(), self.context.using(is_dry=True):
            for child in layer.children():
                if child in self.splitter.mixers:
                    wrap_forward(child, Slot.PROBE, tracer.skipping, patches)
            return tracer.leaks(run, args, kwargs)

    def _agrees(self, layer: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        def observe(**state: bool) -> torch.Tensor:
            upcasts = self.context.state.upcasts
            named = {name: fresh(value, upcasts) for name, value in kwargs.items()}
            with self.context.using(**state), RngFork(self.context.device).seeded(0):
                return first_tensor(forward(*fresh(args, upcasts), **named))

        tp = self.context.tp
        for tolerance in (TOLERANCE, COARSE_TOLERANCE):  # some kernels take half precision only
            with in_float32(layer, self.prober) if tolerance == TOLERANCE else nullcontext():
                if tp.any(attempt(partial(observe, is_dry=True)) is None, _ABOUT):
                    continue
                if tp.any(attempt(partial(observe, has_graph=True, is_dry=True)) is None, _ABOUT):
                    return False
                return is_close(observe(has_graph=True), observe(), tolerance)
        return False


def _reads_between_layers(runs: Runs, trials: _LayerTrials, want: torch.Tensor, prober: Prober) -> bool:
    """Replay the pass, and show the model's own code a shard of zeros wherever it would see a shard."""

    def replay(layer: nn.Module, is_last: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = change_input(lambda _: trials.inputs[layer].clone(), args, kwargs)
        whole = trials.outputs[layer]
        shown = whole if is_last else own_tokens(torch.zeros_like(whole), prober.context.tp)
        return change_output(lambda _: shown.clone(), forward(*args, **kwargs))

    with Patches() as patches:
        for run in runs:
            for layer in run:
                wrap_forward(layer, Slot.PROBE, partial(replay, layer, layer is run[-1]), patches)
        got = prober.run(is_training=True)
    return prober.world.any(isinstance(got, Failure) or not is_close(got, want, TOLERANCE), _ABOUT)
