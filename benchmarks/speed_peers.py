"""The peers of the speed benchmark, each in a plain loop at its best known settings. They expect a Llama-like model."""

import os

import torch
import torch.distributed as dist
from torch import nn


def connect(setup):
    if setup.on_gpus:
        torch.cuda.set_device(setup.device)
    dist.init_process_group("nccl" if setup.on_gpus else "gloo")


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=5e-5, fused=True)


def steps_of(setup, share=True):
    """Each step's input ids and labels; with `share`, this rank's rows only."""
    rows = setup.rows()
    for start in range(0, len(rows), setup.num_rows):
        step = rows[start : start + setup.num_rows]
        step = step[dist.get_rank() :: setup.num_ranks] if share else step
        yield [torch.stack([row[key] for row in step]).to(setup.device) for key in ("input_ids", "labels")]


def transformers_tp(setup, folder):
    from transformers.distributed import DistributedConfig

    connect(setup)
    model, ticks = setup.load(distributed_config=DistributedConfig(tp_size=setup.num_ranks)).train(), []
    # A fused step cannot mix split and whole weights in one group.
    kinds = {type(parameter) for parameter in model.parameters()}
    optimizer = adamw([{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds])
    for ids, labels in steps_of(setup, share=False):
        for index in range(len(ids)):
            with setup.autocast():
                loss = model(ids[index, None], labels=labels[index, None], use_cache=False).loss
            (loss / len(ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        ticks.append(setup.now())
    return ticks


def fsdp2(setup, folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    connect(setup)
    model, ticks = setup.load().train(), []
    mesh = dist.init_device_mesh(setup.device.type, (setup.num_ranks,))
    precision = MixedPrecisionPolicy(torch.bfloat16 if setup.on_gpus else None)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False, mp_policy=precision)
    optimizer = adamw(model.parameters())
    for ids, labels in steps_of(setup):
        for index in range(len(ids)):
            model.set_requires_gradient_sync(index == len(ids) - 1)
            model.set_reshard_after_backward(index == len(ids) - 1)
            (model(ids[index, None], labels=labels[index, None], use_cache=False).loss / len(ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        ticks.append(setup.now())
    return ticks


def deepspeed_zero(setup, folder, stage):
    if not setup.on_gpus:
        os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    connect(setup)
    model, ticks = setup.load().train(), []
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 5_000_000)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": setup.num_rows // setup.num_ranks,
        "zero_optimization": {"stage": stage} | ({} if setup.on_gpus else buckets),
        "bf16": {"enabled": setup.on_gpus},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model.parameters()), config=config)
    for ids, labels in steps_of(setup):
        for index in range(len(ids)):
            engine.backward(engine(ids[index, None], labels=labels[index, None], use_cache=False).loss)
            engine.step()
        ticks.append(setup.now())
    return ticks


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
    rank, last, ticks = dist.get_rank(), setup.num_ranks - 1, []
    part = Part(setup.load().train(), rank, setup.num_ranks).to(setup.device)
    schedule = Schedule1F1B(PipelineStage(part, rank, setup.num_ranks, setup.device), setup.num_rows, loss)
    optimizer = adamw(part.parameters())
    for ids, labels in steps_of(setup, share=False):
        with setup.autocast():
            schedule.step(*[ids] * (rank == 0), target=labels if rank == last else None, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        ticks.append(setup.now())
    return ticks
