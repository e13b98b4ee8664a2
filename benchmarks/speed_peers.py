"""The peers of the speed benchmark, each in a plain loop at its best known settings. They expect a Llama-like model.

Each returns a `Step` for each update.
"""

import os
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

LEARNING_RATE = 5e-5
TOKENS_A_TILE = 512  # of DeepSpeed's tiled loss


class Step(NamedTuple):
    end: float  # seconds
    loss: float | None  # of this rank's rows or tokens, if it has one


def connect(setup):
    if setup.on_gpus:
        torch.cuda.set_device(setup.device)
    dist.init_process_group("nccl" if setup.on_gpus else "gloo")


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, weight_decay=0.0, fused=True)


def adamw_by_mesh(model):
    """A fused step cannot mix weights that are split in different ways, or not at all, in one group."""
    groups = {}
    for parameter in model.parameters():
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return adamw([{"params": group} for group in groups.values()])


def end_step(setup, losses):
    return Step(setup.now(), float(torch.stack(losses).detach().mean()) if losses else None)


def steps_of(setup, share=True):
    """Each step's input ids and labels; with `share`, this rank's rows only."""
    rows = setup.rows()
    for start in range(0, len(rows), setup.num_rows):
        step = rows[start : start + setup.num_rows]
        step = step[dist.get_rank() :: setup.num_ranks] if share else step
        yield [torch.stack([row[key] for row in step]).to(setup.device) for key in ("input_ids", "labels")]


def run_row(model, ids, labels, index, autocast):
    with autocast:
        loss = model(ids[index, None], labels=labels[index, None], use_cache=False).loss
    (loss / len(ids)).backward()
    return loss


def take_step(setup, optimizer, losses):
    optimizer.step()
    optimizer.zero_grad()
    return end_step(setup, losses)


def train_on_shared_rows(setup, model):
    optimizer = adamw_by_mesh(model)
    steps = []
    for ids, labels in steps_of(setup, share=False):
        losses = [run_row(model, ids, labels, index, setup.autocast()) for index in range(len(ids))]
        steps.append(take_step(setup, optimizer, losses))
    return steps


def train_fully_sharded(setup, model, keeps_weights=True):
    """With `keeps_weights`, it neither reshards nor reduces between microbatches, which is faster and larger."""
    optimizer = adamw_by_mesh(model)
    steps = []
    for ids, labels in steps_of(setup):
        losses = []
        for index in range(len(ids)):
            if keeps_weights:
                model.set_requires_gradient_sync(index == len(ids) - 1)
                model.set_reshard_after_backward(index == len(ids) - 1)
            losses.append(run_row(model, ids, labels, index, nullcontext()))
        steps.append(take_step(setup, optimizer, losses))
    return steps


def transformers_tp(setup, folder, splits_experts=False):
    from transformers.distributed import DistributedConfig

    connect(setup)
    experts = {"ep_size": setup.num_ranks} if splits_experts else {}
    config = DistributedConfig(tp_size=setup.num_ranks, **experts)
    return train_on_shared_rows(setup, setup.load(distributed_config=config).train())


def transformers_ep(setup, folder, keeps_weights):
    """Each rank has its own rows and experts, and FSDP2 shards the other weights."""
    from torch.distributed.fsdp import FSDPModule
    from transformers.distributed import DistributedConfig

    connect(setup)
    config = DistributedConfig(fsdp_size=setup.num_ranks, ep_size=setup.num_ranks, fsdp_mixed_precision=setup.on_gpus)
    model = setup.load(distributed_config=config).train()
    for module in model.modules():
        if keeps_weights and isinstance(module, FSDPModule):
            module.set_reshard_after_forward(False, recurse=False)
    return train_fully_sharded(setup, model, keeps_weights)


def fsdp2(setup, folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    connect(setup)
    model = setup.load().train()
    mesh = dist.init_device_mesh(setup.device.type, (setup.num_ranks,))
    precision = MixedPrecisionPolicy(torch.bfloat16 if setup.on_gpus else None)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False, mp_policy=precision)
    return train_fully_sharded(setup, model)


def import_deepspeed(setup):
    if not setup.on_gpus:
        os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # It takes minutes to compile, and serves only the all-reduce of inference.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def start_deepspeed(setup):
    deepspeed = import_deepspeed(setup)
    connect(setup)
    deepspeed.init_distributed(dist.get_backend())
    return deepspeed


def deepspeed_config(setup, stage, num_microbatches):
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 5_000_000)
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": num_microbatches,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage} | ({} if setup.on_gpus else buckets),
        "bf16": {"enabled": setup.on_gpus},
    }


def deepspeed_zero(setup, folder, stage):
    deepspeed = start_deepspeed(setup)
    model = setup.load().train()
    config = deepspeed_config(setup, stage, setup.num_rows // setup.num_ranks)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=config)
    steps = []
    for ids, labels in steps_of(setup):
        losses = []
        for index in range(len(ids)):
            losses.append(engine(ids[index, None], labels=labels[index, None], use_cache=False).loss)
            engine.backward(losses[-1])
            engine.step()
        steps.append(end_step(setup, losses))
    return steps


class TiledLoss(nn.Module):
    """A model with DeepSpeed's tiled loss, which never holds all the logits, as in its recipes for long rows."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.config = model.config

    def forward(self, ids, positions, targets, num_targets):
        from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

        def loss_of_tile(head, hidden, tile_targets):
            return nn.functional.cross_entropy(head(hidden).float(), tile_targets, reduction="sum") / num_targets

        head = self.model.lm_head
        hidden = self.model.model(ids, position_ids=positions, use_cache=False).last_hidden_state
        num_tiles = -(-ids.shape[1] // TOKENS_A_TILE)
        return TiledFusedLogitsLoss.apply(loss_of_tile, head, hidden, targets, None, num_tiles, [head.weight], "sum")


def deepspeed_ulysses(setup, folder, stage):
    """The tiled loss gives the head its gradient during forward, unscaled, so a step is one row."""
    deepspeed = start_deepspeed(setup)
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    groups = UlyssesSPAttentionHF.register_with_transformers(
        setup.model, "sdpa", setup.num_ranks, micro_batch_size=1, seq_length=setup.length, seq_length_is_variable=False
    )
    model = TiledLoss(setup.load().train())
    config = deepspeed_config(setup, stage, num_microbatches=1) | {"sequence_parallel_size": setup.num_ranks}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=config, mpu=groups)
    positions = torch.arange(setup.length, device=setup.device)[None]
    steps = []
    for ids, labels in steps_of(setup, share=False):
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        own = [whole.chunk(setup.num_ranks, dim=1)[dist.get_rank()] for whole in (ids, positions, targets)]
        loss = engine(*own, num_targets=(targets != -100).sum())
        engine.backward(loss)  # DeepSpeed sums the ranks' gradients
        engine.step()
        steps.append(end_step(setup, [loss * setup.num_ranks]))
    return steps


class Part(nn.Module):
    """One stage, untied. The head costs as much as about eight layers, so the last stage gets fewer."""

    def __init__(self, model, rank, num_ranks):
        super().__init__()
        self.is_first, self.body = rank == 0, model.model
        head_cost = model.lm_head.weight.numel() / sum(p.numel() for p in self.body.layers[0].parameters())
        each = (len(self.body.layers) + head_cost) / num_ranks
        self.body.layers = self.body.layers[round(rank * each) : round((rank + 1) * each)]
        self.head = model.lm_head if rank == num_ranks - 1 else nn.Identity()
        if rank < num_ranks - 1:
            self.body.norm = nn.Identity()
        if rank:
            self.body.embed_tokens = None

    def forward(self, x):
        inputs = {"input_ids" if self.is_first else "inputs_embeds": x}
        return self.head(self.body(**inputs, use_cache=False).last_hidden_state)


def torch_pipelining(setup, folder):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def loss(logits, labels):
        return nn.functional.cross_entropy(logits[0, :-1].float(), labels[0, 1:])

    connect(setup)
    rank, last, steps = dist.get_rank(), setup.num_ranks - 1, []
    part = Part(setup.load().train(), rank, setup.num_ranks).to(setup.device)
    schedule = Schedule1F1B(PipelineStage(part, rank, setup.num_ranks, setup.device), setup.num_rows, loss)
    optimizer = adamw(part.parameters())
    for ids, labels in steps_of(setup, share=False):
        losses = []
        target = labels if rank == last else None
        with setup.autocast():
            schedule.step(*[ids] * (rank == 0), target=target, losses=losses, return_outputs=False)
        steps.append(take_step(setup, optimizer, losses))
    return steps
