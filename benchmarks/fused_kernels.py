"""Compares one update with the fused kernels and one of the plain model, on every type that `colo check` can build.

    python -m benchmarks.fused_kernels RESULTS.json [--compile] [--bf16] [TYPE ...]

Results are kept in RESULTS.json as they come. With no types named, it goes on with those that are not there yet.
The kernels' functions run uncompiled, unless `--compile` sends them through inductor, which takes a minute a type.
`--bf16` runs both models under autocast, and allows four times the plain model's own distance from float32.
"""

import argparse
import copy
import json
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

import colo_plugin.hf.accelerator.accelerator  # noqa: F401  (once, before any fork)
from benchmarks.model_types import fill_gaps
from colo_plugin import ColoPlugin, gather_model
from colo_plugin.check.forking import RankFailed, run_forked
from colo_plugin.check.miniature import build_model, shrink_config
from colo_plugin.check.parity import MOST_PARAMETERS
from colo_plugin.check.rows import collate, image_rows, text_rows
from colo_plugin.check.training import LEARNING_RATE
from colo_plugin.check.verdict import Outcome, Reference, Trained
from colo_plugin.config import Refusal
from colo_plugin.ops.compiled import Kernel
from tests.kernels import kernels_in, with_varied_norms

TYPES = [
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
]


def build(config, autocasts, with_vision):
    small = shrink_config(config, depth=4, routes_to_all_experts=autocasts)
    for each in (small, small.get_text_config()):
        each.use_cache = False  # as Trainer sets it
    if small.is_encoder_decoder and getattr(small, "decoder_start_token_id", None) is None:
        small.decoder_start_token_id = 0
    with torch.device("meta"):
        if sum(weight.numel() for weight in build_model(small, with_vision=with_vision).parameters()) > MOST_PARAMETERS:
            raise ValueError("it stays too large")
    torch.manual_seed(0)
    model = with_varied_norms(build_model(small, with_vision=with_vision).train())
    return model, collate(image_rows(model, 2) or text_rows(model, 2))


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def update(model, batch, autocasts, plugins=None):
    """Of a copy of the model. Also returns the kernels that ran."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    backward = torch.Tensor.backward
    if plugins:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16" if autocasts else "no", plugins=plugins)
        model, optimizer = accelerator.prepare(model, optimizer)
        backward = accelerator.backward
    torch.manual_seed(0)
    with torch.autocast("cpu", enabled=autocasts):
        loss = model(**copy.deepcopy(batch)).loss
    kernels = sorted(kernels_in(loss))
    backward(loss)
    optimizer.step()
    return Trained(weights_of(gather_model(model) if plugins else model), [], 0, 0), kernels


def prepare(config, autocasts, with_vision):
    model, batch = build(config, autocasts, with_vision)
    exact, _ = update(model, batch, autocasts=False)
    rounded = update(model, batch, autocasts)[0] if autocasts else exact
    return model, batch, Reference(weights_of(model), exact, rounded)


def prepare_somehow(config, autocasts):
    """As `colo check` does, it goes without the vision tower if that does not shrink."""
    for with_vision, fills_gaps in [(True, False), (True, True), (False, False)]:
        with suppress(Exception):
            return prepare(fill_gaps(copy.deepcopy(config)) if fills_gaps else config, autocasts, with_vision)
    return prepare(fill_gaps(config), autocasts, with_vision=False)


def check_type(name, options, _):
    Kernel.compiles = options.compile
    try:
        model, batch, reference = prepare_somehow(AutoConfig.for_model(name), options.bf16)
    except Exception as error:  # any model's own code may raise anything
        return Outcome.NOT_BUILDABLE, str(error)[:100], []
    try:
        trained, kernels = update(model, batch, options.bf16, [ColoPlugin(zero_stage=0, fused_kernels=True)])
    except Refusal as refusal:
        return Outcome.REFUSED, str(refusal)[:200], []
    assert Kernel.compiles == options.compile, "the compiler failed"
    return *reference.judge([trained])[:2], kernels


def print_summary(results):
    print(dict(Counter(str(outcome) for outcome, _, _ in results.values())))
    print("Types with each kernel:", dict(Counter(name for *_, kernels in results.values() for name in kernels)))
    faults = {name: row for name, row in results.items() if row[0] not in (Outcome.EXACT, Outcome.NOT_BUILDABLE)}
    for name, (outcome, detail, _) in faults.items():
        print(f"{name}: {outcome}. {detail}")
    has_compared = any(outcome == Outcome.EXACT for outcome, _, _ in results.values())
    return not has_compared or any(outcome != Outcome.REFUSED for outcome, _, _ in faults.values())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for name in options.types or [name for name in dict.fromkeys(TYPES) if name not in results]:
        try:
            (results[name],) = run_forked(1, partial(check_type, name, options), 900 if options.compile else 120)
        except RankFailed as failure:
            results[name] = Outcome.FAILED, str(failure)[:200], []
        options.results.write_text(json.dumps(results))
    return print_summary(results)


if __name__ == "__main__":
    raise SystemExit(main())
