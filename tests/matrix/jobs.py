"""Turns a drawn script into a job."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import torch
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback
from transformers.optimization import Adafactor

from colo_plugin.config import Refusal
from colo_plugin.engine import muon
from colo_plugin.ops.compiled import Kernel
from tests.activations.jobs import short_tiles
from tests.four_bit import NF4, FourBitJob, qlora
from tests.kernels import count_graphs
from tests.matrix.draws import NUM_STEPS, ROW_LENGTHS, Draw, Layout
from tests.optimizers.kinds import adam_8bit
from tests.ranks import on_ranks
from tests.training import DECODER, pad, token_rows

SECONDS_TO_HANG = 300
# Equally long and all labelled, so that their mean loss does not depend on how they are dealt to replicas.
EVAL_ROWS = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in token_rows(3, 1, (9, 10))]


def rounds(script):
    """Whether anything in a step has fewer bits than float32."""
    return script.bf16 or script.optimizer == "adamw_8bit"


def orthogonalized_in_float32(matrix):
    """Muon's own iteration runs in bf16, where the last bit of a gradient can move an update by 5%."""
    linear, cubic, quintic = muon._NEWTON_SCHULZ
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(muon._NUM_ITERATIONS):
        gram = x @ x.T
        x = linear * x + (cubic * gram + quintic * gram @ gram) @ x
    return x


def model_config(script):
    num_heads, num_kv_heads = script.heads
    common = dict(tie_word_embeddings=script.tied, initializer_range=0.1)
    if script.family == "gpt2":
        no_dropout = dict(attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
        sizes = dict(n_embd=48, n_inner=80, n_layer=script.num_layers, n_head=num_heads, n_positions=64)
        return common | no_dropout | sizes
    sizes = dict(num_hidden_layers=script.num_layers, num_attention_heads=num_heads, num_key_value_heads=num_kv_heads)
    # A rounding error could change a token's choice of experts, so such a job gives each token to them all.
    num_chosen = script.num_experts if rounds(script) else 2
    router = dict(num_experts_per_tok=num_chosen, output_router_logits=script.router_loss, router_aux_loss_coef=0.1)
    qwen_experts = router | dict(num_experts=script.num_experts, moe_intermediate_size=24)
    local_experts = router | dict(num_local_experts=script.num_experts, intermediate_size=24)
    own = {
        "gemma2": dict(sliding_window=4, query_pre_attn_scalar=8),
        "qwen3_moe": qwen_experts,
        "qwen2_moe": qwen_experts | dict(shared_expert_intermediate_size=40),
        "mixtral": local_experts,
        "gpt_oss": local_experts | dict(sliding_window=4),
    }
    return DECODER | common | sizes | own.get(script.family, {})


def make_optimizer(name, model):
    """`None` leaves AdamW to the Trainer. Large epsilons keep a gradient that is only noise from moving a weight."""
    trained = [each for each in model.parameters() if each.requires_grad]
    if name == "sgd":
        return torch.optim.SGD(trained, lr=0.02, momentum=0.9, weight_decay=0.01)
    if name == "adafactor":
        return Adafactor(trained, lr=3e-3, eps=(1e-6, 1e-3), scale_parameter=False, relative_step=False)
    if name == "adamw_8bit":
        return adam_8bit(trained)
    if name == "muon":
        return muon.MuonWithAdamW(model, lr=3e-3, weight_decay=0.01, eps=0.01)
    return None


@dataclass(frozen=True)
class Refused:
    """A rank's result in place of its logs."""

    message: str
    num_updates: int


class UpdateCounter(TrainerCallback):
    count = 0

    def on_optimizer_step(self, *args, **kwargs):
        self.count += 1


@dataclass
class DrawnJob(FourBitJob):
    """It loads its model from a folder, in 4 bits or not."""

    draw: Draw = None
    updates: UpdateCounter = None

    def launch(self, num_ranks, function, *args):
        def run():
            with ExitStack() as stack:
                stack.enter_context(count_graphs())  # dynamo's graphs run as they are: inductor would take minutes
                # Tracing the fused kernels takes each rank seconds, so many ranks run the same functions untraced.
                stack.enter_context(mock.patch.object(Kernel, "compiles", num_ranks <= 2))
                stack.enter_context(mock.patch.object(muon, "_orthogonalized", orthogonalized_in_float32))
                if self.draw.script.tiled:
                    stack.enter_context(short_tiles(4))
                try:
                    return function(*args)
                except Refusal as refusal:
                    return Refused(str(refusal), self.updates.count)

        assert self.base  # made before the ranks start
        return on_ranks(num_ranks, run, seconds=SECONDS_TO_HANG)

    def load(self, folder, quantizes):
        script = self.draw.script
        model = super().load(folder, quantizes and script.four_bit is not None)
        if script.eager_attention:
            model.set_attn_implementation("eager")
        for module in model.modules():
            if getattr(module, "support_avx512bf16_for_cpu", False):
                module.support_avx512bf16_for_cpu = False  # or an evaluation would repack the weights for good
        return model

    def make_trainer(self, folder, num_ranks=1, plugin=None):
        job = copy.copy(self)
        accumulation = self.draw.num_microbatches // Layout(num_ranks, plugin or {}).dp
        job.args = self.args | dict(gradient_accumulation_steps=max(accumulation, 1))
        if plugin is not None:
            plugin = {"tp_degree": None} | plugin
            if self.draw.script.torch_compile:
                job.args["torch_compile_backend"] = "aot_eager"
            if self.draw.resume_step:
                job.args |= dict(save_strategy="steps", save_steps=self.draw.resume_step)
        return super(DrawnJob, job).make_trainer(folder, num_ranks, plugin)


def training_arguments(script):
    args = dict(
        max_steps=NUM_STEPS,
        per_device_train_batch_size=script.batch_size,
        per_device_eval_batch_size=1,
        max_grad_norm=0.5 if script.clipping else 0.0,
        label_smoothing_factor=0.1 if script.label_smoothing else 0.0,
        bf16=script.bf16,
    )
    if script.checkpointing:
        options = dict(use_reentrant=script.checkpointing == "reentrant")
        args |= dict(gradient_checkpointing=True, gradient_checkpointing_kwargs=options)
    if script.evaluates:
        args |= dict(eval_strategy="steps", eval_steps=2)
    return args


def make_job(draw):
    script = draw.script
    updates = UpdateCounter()
    layouts = [each for each in (draw.layout, draw.resume_layout) if each]

    def trainer(model, **options):
        return Trainer(model, optimizers=(make_optimizer(script.optimizer, model), None), **options)

    def eval_losses(trainer):
        if script.router_loss and any(layout.dp > 1 for layout in layouts):
            return []  # stock DDP multiplies the router's part by the number of replicas, so one process is no oracle
        return [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]

    collator = DataCollatorWithFlattening() if script.packed else pad
    return DrawnJob(
        family=script.family,
        config=model_config(script),
        args=training_arguments(script),
        rows=token_rows(NUM_STEPS * draw.num_microbatches * script.batch_size, draw.seed, ROW_LENGTHS),
        edit=qlora(use_dora=script.adapter == "dora") if script.adapter else lambda model: model,
        trainer=trainer,
        options=dict(data_collator=collator, eval_dataset=EVAL_ROWS, callbacks=[updates]),
        after=eval_losses,
        quantization={} if script.four_bit == "fp4" else NF4,
        is_stored=script.four_bit == "stored",
        is_lazy=script.lazy_loading,
        draw=draw,
        updates=updates,
    )
