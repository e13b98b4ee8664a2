"""The planner multiplies a Trainer's accumulation steps. Its arguments may serve another Trainer or trial later."""

from __future__ import annotations

from typing import Any

_RECORD = "_colo_accumulation"  # the script's number, and the factor


def scale(args: Any, factor: int) -> None:
    if factor > 1:
        vars(args)[_RECORD] = (args.gradient_accumulation_steps, factor)
        args.gradient_accumulation_steps *= factor


def given(args: Any) -> int:
    """The script's own number."""
    steps, factor = vars(args).get(_RECORD, (args.gradient_accumulation_steps, 1))
    return steps if args.gradient_accumulation_steps == steps * factor else args.gradient_accumulation_steps


def restore(args: Any) -> int:
    """Put back the script's number, unless it has set another since. Returns the factor."""
    given, factor = vars(args).pop(_RECORD, (args.gradient_accumulation_steps, 1))
    if args.gradient_accumulation_steps == given * factor:
        args.gradient_accumulation_steps = given
    return factor
