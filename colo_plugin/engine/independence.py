"""Finds out whether an optimizer takes the same steps when each call sees only some of its parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from colo_plugin.engine.optimizer_calls import Counters, groups_of, marks_of, standing_in
from colo_plugin.engine.optimizer_twin import Probes, make_twin, refuse_collective
from colo_plugin.tensor.flat_shard import whole_shape

_LONGEST_SIDE = 16
_GRADIENT_SCALES = (1e-3, 1.0, 1e3, 1e-1)  # one a step, so that clipping by a global norm shows, whatever its limit


class _SameDraws(TorchDispatchMode):
    """Random numbers do not depend on the order of the calls, and the job's own stream does not move."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.gpus = [device] if device.type == "cuda" else []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        refuse_collective(func)
        with torch.random.fork_rng(self.gpus, enabled=torch.Tag.nondeterministic_seeded in func.tags):
            return func(*args, **(kwargs or {}))


def why_not_independent(optimizer: Optimizer, parameters: Sequence[torch.Tensor], device: torch.device) -> str | None:
    """Tries twins of it on small tensors that stand for `parameters`. `None` if it treats each on its own."""
    group_of = {parameter: id(group) for group in groups_of(optimizer) for parameter in group["params"]}
    samples = list({(group_of[each], len(whole_shape(each))): each for each in parameters}.values())
    count = 2 * len(samples)
    try:
        with torch.compiler.set_stance("force_eager"), _SameDraws(device):
            together, options = _train(optimizer, samples, device, None)
            # Two ranks own half of the tensors each, and step them one at a time. A third owns none.
            ranks = [_train(optimizer, samples, device, range(first, count, 2)) for first in (0, 1)]
            ranks.append(_train(optimizer, samples, device, ()))
        if not any(update.any() for update in together):
            return "its step() does not update the weights"
    except Exception as error:
        return f"it fails on stand-ins for its parameters ({type(error).__name__}: {error})"
    is_same = all(
        (ranks[index % 2][0][index] - update).norm() <= 1e-3 * update.norm() for index, update in enumerate(together)
    )
    if is_same and all(theirs == options for _, theirs in ranks):
        return None
    return "its update of one parameter depends on the others"


def _train(
    optimizer: Optimizer, samples: list[torch.Tensor], device: torch.device, owned: Sequence[int] | None
) -> tuple[list[torch.Tensor], list[Any]]:
    """Each probe's update, and the numbers in the groups. With no `owned`, it steps as stock does."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Sequence[int]) -> torch.Tensor:
        return torch.randn([min(side, _LONGEST_SIDE) for side in shape], generator=generator, device="cpu").to(device)

    probes: Probes = {
        each: [torch.nn.Parameter(draw(whole_shape(each)) * size) for size in (0.01, 0.1)] for each in samples
    }
    for parameter, pair in probes.items():
        for probe in pair:
            vars(probe).update(marks_of(parameter))
    tensors = [probe for pair in probes.values() for probe in pair]
    starts = [probe.detach().clone() for probe in tensors]
    twin = make_twin(optimizer, probes, shares_state=owned is not None)
    for step, scale in enumerate(_GRADIENT_SCALES):
        for index, probe in enumerate(tensors):
            probe.grad = draw(probe.shape) * scale * (1 + 4 * ((index + step) % 2))
        if owned is None:
            twin.step()
            continue
        counters = Counters(twin)
        for stand_ins in [{tensors[index]: tensors[index]} for index in owned] or [{}]:
            counters.rewind()
            with standing_in(twin, stand_ins, twin.state):
                twin.step()
    updates = [(probe.detach() - start).nan_to_num() for probe, start in zip(tensors, starts, strict=True)]
    numbers = Counters(twin).first[: len(groups_of(twin))]
    return updates, [{key: float(value or 0) for key, value in group.items()} for group in numbers]
