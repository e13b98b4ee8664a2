"""GRPO's and RLOO's configs size a generation batch by `world_size`, which counts replicas only once it has a layout.

They take `generation_batch_size` or `steps_per_generation`, and derive the other. Which was given is noted as the
config is made, since afterwards nothing tells.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger("colo_plugin")
_RECORD = "_colo_generation_batch"  # whether its size was given, and the `world_size` that the numbers suit


def _has_one(args: Any) -> bool:
    return hasattr(args, "generation_batch_size") and hasattr(args, "steps_per_generation")


def note_what_is_given(kind: Any) -> None:
    """`kind` is `TrainingArguments`. TRL's configs call its `__post_init__` before they derive anything."""
    post_init = kind.__post_init__

    @functools.wraps(post_init)
    def noting(args: Any) -> None:
        post_init(args)
        if _has_one(args):
            vars(args)[_RECORD] = (args.generation_batch_size is not None, args.world_size)

    kind.__post_init__ = noting


def _rows_in_microbatch(args: Any) -> int:
    """Over all the replicas."""
    return args.per_device_train_batch_size * args.world_size


def fit(args: Any, splits_model: bool) -> None:
    """Derive the other number again, as a stock job with one process for each replica would."""
    if not _has_one(args) or not (splits_model or _RECORD in vars(args)):
        return
    is_size_given, world_size = vars(args).get(_RECORD, (None, None))
    if world_size == args.world_size:
        return
    vars(args)[_RECORD] = (is_size_given, args.world_size)
    rows = _rows_in_microbatch(args)
    if is_size_given:
        args.steps_per_generation = max(args.generation_batch_size // rows, 1)
    elif args.generation_batch_size != rows * args.steps_per_generation:
        args.generation_batch_size = rows * args.steps_per_generation
        if is_size_given is None and args.should_log:
            logger.warning(
                f"[colo] generation_batch_size is now {args.generation_batch_size}, to keep steps_per_generation="
                f"{args.steps_per_generation}. To keep a size of your own, import ColoPlugin before making the config."
            )


def problems(args: Any) -> Iterator[str]:
    """The config's own checks, which it made for a batch on every rank."""
    replicas = f"{args.world_size} replica{'s' * (args.world_size > 1)}"
    if args.generation_batch_size % _rows_in_microbatch(args):
        yield (
            f"generation_batch_size={args.generation_batch_size} must be a multiple of per_device_train_batch_size="
            f"{args.per_device_train_batch_size} x {replicas}. Change it, or set steps_per_generation instead."
        )
    if args.generation_batch_size % args.num_generations:
        yield (
            f"With {replicas}, a generation batch has {args.generation_batch_size} completions, which do not divide "
            f"into groups of num_generations={args.num_generations}. Raise per_device_train_batch_size or "
            "gradient_accumulation_steps, or set generation_batch_size."
        )
    group = getattr(args, "num_generations_eval", None) or args.num_generations
    if args.eval_strategy != "no" and (rows := args.per_device_eval_batch_size * args.world_size) % group:
        yield (
            f"With {replicas}, an evaluation batch has {rows} completions, which do not divide into groups of "
            f"{group}. Change per_device_eval_batch_size or num_generations_eval."
        )
