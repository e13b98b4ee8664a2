"""Tells the planner about a real job, and applies its choice."""

from __future__ import annotations

import logging
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import nn
from transformers import Trainer

from colo_plugin.comm.connections import ranks_per_machine
from colo_plugin.comm.dims import ParallelDims, layout_problems
from colo_plugin.comm.group import Group
from colo_plugin.config import Settings, format_bytes, refuse
from colo_plugin.hf import arguments
from colo_plugin.hf.known_optimizers import is_known_to_shard
from colo_plugin.hf.models.structure import describe, pretrained_within
from colo_plugin.hf.trainer import accumulation
from colo_plugin.memory.cuda import USABLE_SHARE
from colo_plugin.planner.estimate import Estimate
from colo_plugin.planner.inputs import Hardware, Workload
from colo_plugin.planner.naming import name_settings
from colo_plugin.planner.rates import CPU, gpu_rates
from colo_plugin.planner.search import Allows, estimate_layouts

logger = logging.getLogger("colo_plugin")
ASSUMED_LENGTH = 1024
SAMPLED_ROWS = 256


def _recomputes(model: nn.Module | None, args: Any = None) -> bool:
    is_asked_for = any(getattr(args, name, False) for name in ("activation_checkpointing", "gradient_checkpointing"))
    modules = model.modules() if model is not None else ()
    return is_asked_for or any(vars(module).get("gradient_checkpointing") for module in modules)


def samples_in_groups(args: Any) -> bool:
    """As GRPO and RLOO do."""
    return hasattr(args, "num_generations")


def _shares_more(settings: Settings, given: Settings) -> bool:
    """Whether more ranks share a batch than the user asked for."""
    return (settings.tp, settings.pp, settings.cp) != (given.tp, given.pp, given.cp)


def _hardware(settings: Settings, world: Group, torch_device: torch.device) -> Hardware:
    """The smallest rank's memory. Totals, not what is free now, so that a restart picks the same layout."""
    host, per_machine = psutil.virtual_memory().total, ranks_per_machine()
    if torch_device.type == "cuda":
        total = torch.cuda.get_device_properties(torch_device).total_memory
        device, rates = int(min(settings.device_memory or total, total) * USABLE_SHARE), gpu_rates(total, per_machine)
    else:
        device, rates = settings.device_memory or host // per_machine, CPU
    sizes = world.all_gather_object((device, host), "the ranks' memory")
    device, host = map(min, zip(*sizes, strict=True))
    return Hardware(
        world.size, per_machine, device, host, rates, torch_device.type == "cuda" or bool(settings.device_memory)
    )


def _sample_rows(dataset: Any, max_length: int | None) -> tuple[int, float]:
    """The longest of some rows, and their share of labelled tokens. A stream is not read, since that may consume it."""
    if hasattr(dataset, "colo_row_length"):
        return dataset.colo_row_length, 1.0
    try:
        with torch.random.fork_rng([]):
            rows = [dataset[index] for index in range(0, len(dataset), max(len(dataset) // SAMPLED_ROWS, 1))]
        lengths = [len(row["input_ids"]) for row in rows]
        labels = [torch.as_tensor(row.get("labels", row["input_ids"])) for row in rows]
        return max(lengths), min(sum(int((row != -100).sum()) for row in labels) / sum(lengths), 1.0)
    except (TypeError, KeyError, ValueError, AttributeError, IndexError, NotImplementedError, RuntimeError):
        return max_length or ASSUMED_LENGTH, 1.0


def _choose(
    model: nn.Module,
    given: Settings,
    work: Workload,
    allows: Allows,
    world: Group,
    device: torch.device,
) -> Estimate:
    hardware = _hardware(given, world, device)
    estimates: list[Estimate] = []
    with world.failing_together("planning the layout"):
        if world.index == 0:
            estimates = estimate_layouts(describe(model, given), given, work, hardware, allows)
    fitting = [estimate for estimate in estimates if estimate.fits(hardware)]
    smallest = min(estimates, key=lambda estimate: estimate.least_device_bytes, default=None)
    best = world.broadcast_object(fitting[0] if fitting else smallest, "the planner's choice")
    if best is None:
        section = given.as_section()
        refuse([f"No layout suits this model and {section}. Set tp_degree, pp_degree and zero_stage yourself."])
    assert best is not None
    if given.leaves_layout_open and world.index == 0:
        why = f"the best of {len(fitting)} that fit" if fitting else "the smallest, though none seems to fit"
        logger.warning(
            f"[colo] The planner chose {name_settings(best.settings, world.size)}.\n"
            f"[colo] It is {why}, at the speeds of one {hardware.rates.name} a rank.\n"
            f"[colo] For {work.length}-token rows it estimates {format_bytes(best.device_bytes)} of each device's "
            f"{format_bytes(hardware.device_bytes)}."
        )
    return best


class TrainerDriver:
    """A Trainer knows its rows and its batch, and can change its accumulation to suit a layout."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.timeout = timedelta(seconds=trainer.args.ddp_timeout)

    def choose_layout(
        self, given: Settings, model: nn.Module | None, world: Group, device: torch.device
    ) -> tuple[Settings, Estimate]:
        accumulation.restore(self.trainer.args)
        best = _plan_for_trainer(self.trainer, given, world, device)
        # Fewer replicas take more microbatches each, so the global batch stays the stock Trainer's.
        before, after = (ParallelDims.of(settings, world.size) for settings in (given, best.settings))
        accumulation.scale(self.trainer.args, before.dp // after.dp)
        arguments.hand_over(self.trainer, [self.trainer.args], best.settings)
        return best.settings, best

    def recomputes(self, model: nn.Module | None) -> bool:
        return _recomputes(self.trainer.model, self.trainer.args)

    def trains(self, model: nn.Module) -> bool:
        return model is self.trainer.model


class LoopDriver:
    """A hand-written loop fixes its own accumulation, so only layouts with a batch for each rank keep its meaning."""

    def __init__(self, timeout: timedelta) -> None:
        self.timeout = timeout

    def choose_layout(
        self, given: Settings, model: nn.Module | None, world: Group, device: torch.device
    ) -> tuple[Settings, Estimate | None]:
        if model is not None and given.leaves_layout_open:
            work = Workload(1, ASSUMED_LENGTH, world.size, _recomputes(model))

            def allows(settings: Settings) -> bool:
                # Under ep the ranks must run the model in step, which only the loop's author can know.
                return not _shares_more(settings, given) and settings.ep == given.ep

            best = _choose(model, given, work, allows, world, device)
            return best.settings, best
        if given.leaves_layout_open and world.size > 1:
            logger.warning("[colo] No model is prepared yet, so the layout is plain data parallel. Prepare it first.")
        settings = replace(given, zero_stage=0) if given.leaves_layout_open else given
        refuse(layout_problems(settings, world.size))
        return settings, None

    def recomputes(self, model: nn.Module | None) -> bool:
        return _recomputes(model)

    def trains(self, model: nn.Module) -> bool:
        return False


def _plan_for_trainer(trainer: Any, given: Settings, world: Group, device: torch.device) -> Estimate:
    args, model = trainer.args, trainer.model
    length, labelled = _sample_rows(trainer.train_dataset, getattr(args, "max_length", None))
    num_replicas = ParallelDims.of(given, world.size).dp
    rows = args.per_device_train_batch_size * (2 if hasattr(trainer, "ref_model") else 1)  # chosen and rejected
    work = Workload(
        rows,
        length,
        args.gradient_accumulation_steps * num_replicas,
        _recomputes(model, args),
        args.bf16 or args.fp16,
        labelled,
    )
    # Settings that need split weights leave no safer choice, and the optimizer is then tried as in any given layout.
    asks_for_split = given.zero_shard_degree or given.sequence_parallel
    optimizer_allows_split = bool(asks_for_split) or is_known_to_shard(trainer)
    # A layout that would be refused is no choice, so pipelines and split sequences go to models known to allow them.
    is_plain_decoder = bool(getattr(getattr(pretrained_within(model), "config", None), "base_model_pp_plan", None))
    keeps_batches = (
        not args.accelerator_config.split_batches
        and getattr(args, "train_sampling_strategy", "") != "batch_rebalance"
        and not samples_in_groups(args)
    )
    # A loader of the script's own may be sharded by rank, which only a layout with a batch for each rank keeps whole.
    has_own_loader = type(trainer).get_train_dataloader is not Trainer.get_train_dataloader
    if has_own_loader and not (given.pp_cuts or given.sequence_parallel):
        keeps_batches = False
    # Under ep every rank calls the model equally often, which generation and a loader of the script's own may not do.
    runs_in_step = not (has_own_loader or samples_in_groups(args) or getattr(args, "predict_with_generate", False))

    def allows(settings: Settings) -> bool:
        splits_weights = settings.tp > 1 or settings.pp > 1 or settings.zero > 0 or settings.ep != given.ep
        splits_rows = settings.sequence_parallel != given.sequence_parallel or settings.cp != given.cp
        is_bold = (settings.pp > 1 and not given.pp_cuts) or splits_rows
        return (
            (optimizer_allows_split or not splits_weights)
            and (is_plain_decoder or not is_bold)
            and (keeps_batches or not _shares_more(settings, given))
            and (runs_in_step or settings.ep == given.ep)
        )

    return _choose(model, given, work, allows, world, device)
