"""Draws a training script and its layouts. A draw is a pure function of its seed."""

import math
from dataclasses import dataclass
from random import Random

from colo_plugin.config import PLACEMENTS, SCHEDULES, TP_STYLES

MAX_RANKS = 8
NUM_STEPS = 3
ROW_LENGTHS = (5, 14)
# How often a setting ignores one of the documented rules. Such a layout stays in, and has to be refused by name.
SLIP = 0.03

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_LLAMA = (*_ATTENTION, "gate_proj", "up_proj", "down_proj")
# Each family, with the linear layers that a `tp_plan` may name.
DENSE = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma2": _LLAMA,
    "phi3": ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
    "gpt2": ("c_attn", "attn.c_proj", "c_fc", "mlp.c_proj"),
}
MIXTURES = dict.fromkeys(("qwen3_moe", "mixtral", "qwen2_moe", "gpt_oss"), _ATTENTION)


@dataclass(frozen=True)
class Script:
    """What the stock Trainer and the plugin both train."""

    family: str
    num_layers: int
    heads: tuple[int, int]  # of queries, and of keys and values
    num_experts: int
    router_loss: bool
    tied: bool
    eager_attention: bool
    adapter: str | None
    four_bit: str | None
    optimizer: str
    bf16: bool
    checkpointing: str | None
    batch_size: int
    clipping: bool
    label_smoothing: bool
    packed: bool
    tiled: bool
    evaluates: bool
    lazy_loading: bool
    torch_compile: bool


@dataclass(frozen=True)
class Layout:
    num_ranks: int
    settings: dict  # of ColoPlugin

    @property
    def dp(self):
        replica = math.prod(self.settings.get(f"{axis}_degree", 1) for axis in ("tp", "pp", "cp"))
        return max(self.num_ranks // replica, 1)


@dataclass(frozen=True)
class Draw:
    seed: int
    script: Script
    num_microbatches: int  # of a step, over all replicas
    layout: Layout
    resume_step: int | None
    resume_layout: Layout | None

    def __str__(self):
        script = [key if value is True else f"{key}={value}" for key, value in vars(self.script).items() if value]
        parts = [" ".join(script), f"microbatches={self.num_microbatches}", _describe(self.layout)]
        if self.resume_layout:
            parts.append(f"resumed after step {self.resume_step} on {_describe(self.resume_layout)}")
        return " | ".join(parts)


def _describe(layout):
    return " ".join([f"ranks={layout.num_ranks}", *(f"{key}={value}" for key, value in layout.settings.items())])


class Dice(Random):
    def chance(self, probability):
        return self.random() < probability

    def allows(self, is_valid):
        return self.chance(SLIP) or is_valid

    def divisor(self, number):
        """One above 1, if there is any."""
        return self.choice([each for each in range(2, number + 1) if number % each == 0] or [1])


def draw(seed):
    dice = Dice(seed)
    script = _draw_script(dice)
    layout = _draw_layout(Dice(dice.random()), script)
    num_microbatches = layout.dp * dice.choice([1, 2, 3, 4, 5] if layout.dp <= 2 else [1, 2])
    if not dice.chance(0.35):
        return Draw(seed, script, num_microbatches, layout, None, None)
    other = layout if dice.chance(0.4) else _draw_layout(Dice(dice.random()), script)
    while num_microbatches % other.dp:  # a resumed run keeps the global batch
        other = _draw_layout(Dice(dice.random()), script)
    return Draw(seed, script, num_microbatches, layout, dice.randrange(1, NUM_STEPS), other)


def _draw_script(dice):
    has_experts = dice.chance(0.4)
    adapter = dice.choice([None, None, None, "lora", "lora", "lora" if has_experts else "dora"])
    optimizer = dice.choice(["adamw", "adamw", "adamw", "sgd", "sgd", "adafactor", "muon", "adamw_8bit"])
    return Script(
        family=dice.choice(list(MIXTURES if has_experts else DENSE)),
        num_layers=dice.choice([2, 3, 4, 4, 5]),
        heads=dice.choice([(4, 2), (4, 4), (3, 1), (6, 3)]),
        num_experts=dice.choice([3, 4, 5]) if has_experts else 0,
        router_loss=has_experts and dice.chance(0.5),
        tied=dice.chance(0.5),
        eager_attention=dice.chance(0.25),
        adapter=adapter,
        four_bit=dice.choice([None, None, None, "nf4", "fp4", "stored"]) if adapter else None,
        optimizer=optimizer,
        # The other optimizers scale bf16's noise up to the size of an update, so no tolerance would mean anything.
        bf16=optimizer in ("adamw", "sgd") and dice.chance(0.2),
        checkpointing=dice.choice([None, None, "plain", "plain", "reentrant"]),
        batch_size=dice.choice([1, 2]),
        clipping=dice.chance(0.7),
        label_smoothing=dice.chance(0.1),
        packed=dice.chance(0.3),
        tiled=dice.chance(0.15),
        evaluates=dice.chance(0.4),
        lazy_loading=dice.chance(0.6),
        torch_compile=dice.chance(0.04),
    )


def _draw_layout(dice, script):
    num_ranks = dice.choice([1, 2, 2, 2, 3, 4, 4, 4, 4, 5, 6, 6, 7, MAX_RANKS, MAX_RANKS, MAX_RANKS])
    degrees = _draw_degrees(dice, script, num_ranks)
    tp, pp, cp = (degrees[axis] for axis in ("tp", "pp", "cp"))
    settings = {f"{axis}_degree": degrees[axis] for axis in ("tp", "pp", "cp") if degrees[axis] > 1}
    is_planned = tp == pp == 1 and dice.chance(0.2)  # with no tp_degree, pp_degree or zero_stage, the planner picks
    if not is_planned:
        settings["zero_stage"] = dice.choice([0, 1, 2, 3, 3] if dice.allows(pp == 1) else [0, 1, 2])

    def degree_within_gradient_ranks():
        return dice.randint(2, MAX_RANKS) if dice.chance(SLIP) else dice.divisor(degrees["dp"] * cp)

    if dice.allows(script.num_experts > 0) and dice.chance(0.7):
        settings["ep_degree"] = degree_within_gradient_ranks()
    if dice.allows(settings.get("zero_stage") != 0) and dice.chance(0.3):
        settings["zero_shard_degree"] = 1 if dice.chance(0.2) else degree_within_gradient_ranks()
    if dice.allows(tp > 1 and cp == 1) and dice.chance(0.5):
        settings["sequence_parallel"] = True
    if dice.chance(0.35 if tp > 1 else 0.03):
        # Any style for any layer: a plan that does not suit the model may cost speed, and nothing else.
        names = dice.sample([*(DENSE | MIXTURES)[script.family], "lm_head"], dice.randint(1, 3))
        settings["tp_plan"] = {name: dice.choice(TP_STYLES) for name in names}
    settings |= _draw_pipeline(dice, script, pp)
    if dice.allows(script.checkpointing is not None) and dice.chance(0.4):
        settings["offload_activations"] = True
    if dice.chance(0.6):
        settings["placement"] = dice.choice([*PLACEMENTS, "auto"])
    if dice.chance(0.8 if settings.get("placement") == "auto" else 0.2):
        settings["device_memory"] = _device_memory(dice, script, settings)
    if dice.chance(0.4):
        settings["fused_kernels"] = dice.chance(0.75)
    if dice.chance(0.5):
        settings["async_save"] = True
    return Layout(num_ranks, settings)


def _draw_degrees(dice, script, num_ranks):
    """Each prime factor of the ranks goes to one axis."""
    degrees = dict(tp=1, pp=1, cp=1, dp=1)
    for prime in (2, 3, 5, 7):
        while num_ranks % prime == 0:
            num_ranks //= prime
            axes = ["tp", "tp", "cp", "dp", "dp"]
            if dice.allows(degrees["pp"] * prime <= script.num_layers):
                axes += ["pp", "pp"]
            degrees[dice.choice(axes)] *= prime
    if dice.chance(SLIP):
        degrees[dice.choice(["tp", "pp", "cp"])] += 1
    return degrees


def _draw_pipeline(dice, script, pp):
    settings = {}
    if dice.chance(0.8 if pp > 1 else 0.05):
        can_interleave = dice.allows(2 * pp <= script.num_layers)
        settings["schedule"] = dice.choice([each for each in SCHEDULES if each != "interleaved" or can_interleave])
    if dice.allows(pp > 1) and dice.chance(0.35):
        num_stages = max(pp, 2) * (2 if settings.get("schedule") == "interleaved" else 1)
        layers = range(1, max(script.num_layers, num_stages))
        settings["pp_cuts"] = sorted(dice.sample(layers, num_stages - 1))
    return settings


def _device_memory(dice, script, settings):
    """Enough for the job. Under `auto` it may be too little for all the model data, which then has to move."""
    if settings.get("placement") != "auto":
        return 2**26
    layer_bytes = 4 * (24_000 + 4_000 * script.num_experts)
    token_bytes = 4 * (1_200 + 300 * script.num_experts) * (2 if script.adapter else 1)
    num_microbatches_held = 5 if "pp_degree" in settings else 1
    num_layers_held = 2 if script.checkpointing else script.num_layers * num_microbatches_held + 1
    activations = token_bytes * script.batch_size * ROW_LENGTHS[1] * num_layers_held
    return activations + dice.choice([3, 4, 6]) * layer_bytes
