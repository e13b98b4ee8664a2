"""What gpu_speed.py compares the plugin with: plain torch loops, with eager or compiled layers."""

import functools
import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.dry_run import Job, Recorder, Result  # isort: skip

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


def _keeping_alternate_products() -> Any:
    """Selective recomputation as in the published runs, which keep attention's result too."""
    turns = {is_recomputing: itertools.cycle([True, False]) for is_recomputing in (False, True)}

    def choose(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if operation == torch.ops.aten.mm.default:
            is_kept = next(turns[context.is_recompute])
        else:
            is_kept = "attention" in operation.name()
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(choose)


@dataclass(frozen=True)
class OneGpu:
    """The whole model on one GPU, with any adapters in the dtype of its weights."""

    is_compiled: bool
    is_selective: bool = False

    def build_model(self, job: Job) -> nn.Module:
        return self.wrap(job, job.build_model("cuda").to(job.dtype))

    def wrap(self, job: Job, model: nn.Module) -> nn.Module:
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        llama = model.get_base_model() if job.lora_rank else model
        for layer in llama.model.layers:
            if job.recomputes:
                selection = dict(context_fn=_keeping_alternate_products) if self.is_selective else {}
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, **selection)
            if self.is_compiled:
                layer.forward = torch.compile(layer.forward, fullgraph=True)
        if self.is_compiled:
            llama.loss_function = torch.compile(llama.loss_function)
        return model

    def __call__(self, job: Job, folder: Path) -> Result:
        model = self.build_model(job).train()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, fused=True)
        batch = torch.utils.data.default_collate([job.row(index) for index in range(job.microbatch)])
        # Under tp or pp, several of the plugin's ranks share each microbatch.
        count = job.num_microbatches // job.settings.get("tp_degree", 1) // job.settings.get("pp_degree", 1)
        recorder = Recorder()
        for _ in range(job.num_steps):
            for _ in range(count):
                model(**{name: tensor.cuda() for name, tensor in batch.items()}).loss.backward()
            nn.utils.clip_grad_norm_(weights, max_norm=1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            recorder.on_step_end()
        return recorder.result(count * job.microbatch * job.length)


class FSDP2(OneGpu):
    """With fp32 shards, bf16 gathers and fp32 reductions. It offloads where the plugin does."""

    def build_model(self, job: Job) -> nn.Module:
        offloads = "placement" in job.settings
        if offloads:  # a launcher leaves each rank one thread, and the host steps the optimizer
            torch.set_num_threads(job.machine.cores // job.num_gpus)
        alone = dict(store=torch.distributed.HashStore(), rank=0, world_size=1) if job.num_gpus == 1 else {}
        torch.distributed.init_process_group("cpu:gloo,cuda:nccl", **alone)
        model = self.wrap(job, replace(job, dtype=torch.float32).build_model("meta"))
        units = list(model.model.layers)
        if offloads:  # or both would stay on the small GPU
            units += [model.model.embed_tokens, model.lm_head]
        for unit in (*units, model):
            fully_shard(
                unit,
                mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
                offload_policy=CPUOffloadPolicy() if offloads else OffloadPolicy(),
            )
        model.to_empty(device="cpu" if offloads else "cuda")
        model.model.rotary_emb.cuda()
        return model
