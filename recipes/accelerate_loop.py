"""Fine-tune with a hand-written Accelerate loop that works under every layout, pipelines included.

accelerate launch --config configs/colo.yaml recipes/accelerate_loop.py --model NAME --data FILE --output_dir DIR
"""

import math
from dataclasses import dataclass
from itertools import count, islice

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import get_linear_schedule_with_warmup

from colo_plugin import ColoPlugin, recipe
from colo_plugin.data import Collator, DataArguments, load_supervised


@dataclass
class LoopArguments:
    """The flags of TrainingArguments that this loop follows."""

    output_dir: str = "out/accelerate_loop"
    learning_rate: float = 5e-5
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    warmup_steps: int = 0
    num_train_epochs: float = 1.0
    max_steps: int = -1
    per_device_train_batch_size: int = 4
    gradient_accumulation_steps: int = 2
    gradient_checkpointing: bool = False
    bf16: bool = False
    fp16: bool = False
    seed: int = 42

    def __post_init__(self):
        if self.gradient_accumulation_steps < 1 or self.num_train_epochs <= 0 or self.max_grad_norm < 0:
            raise ValueError("Use a positive --gradient_accumulation_steps, --num_train_epochs and --max_grad_norm.")


def count_labels(batch):
    return (batch["labels"][:, 1:] != -100).sum()  # nothing predicts the first token


def steps_of(loader, num_microbatches):
    """Each step's microbatches, epoch after epoch."""
    for epoch in count():
        loader.set_epoch(epoch)
        batches = iter(loader)
        while microbatches := list(islice(batches, num_microbatches)):
            yield microbatches


@torch.no_grad()
def held_out_loss(accelerator, model, loader):
    """The loader gives one row at a time, so that gather_for_metrics can drop the rows that it repeats."""
    model.eval()
    rows = [accelerator.gather_for_metrics((model(**row).loss[None], count_labels(row)[None])) for row in loader]
    losses, counts = map(torch.cat, zip(*rows, strict=True))
    return float((losses * counts).sum() / counts.sum())


def train_step(accelerator, model, microbatches):
    """Forward and backward. The loss is the mean over all the label tokens of the global batch."""
    # Gradients are averaged over the replicas, so each divides by the mean count.
    num_labels = accelerator.reduce(sum(map(count_labels, microbatches)).float(), "mean")
    loss = accelerator.pipeline_step(lambda batch: model(**batch).loss * count_labels(batch) / num_labels, microbatches)
    return float(accelerator.reduce(loss, "mean"))


def main() -> None:
    with recipe.plain_errors():
        model_args, data_args, args = recipe.parse_arguments(LoopArguments, DataArguments)
        tokenizer = recipe.load_tokenizer(model_args)
        splits = load_supervised(data_args, tokenizer)
        recipe.show_data(splits, data_args.dry_run)
        precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "no"
        accelerator = Accelerator(mixed_precision=precision, plugins=[ColoPlugin()])
        model = recipe.load_model(model_args)
        if args.gradient_checkpointing:
            model.gradient_checkpointing_enable()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        muon = recipe.chosen_optimizer(model, model_args, args)
        rows = dict(collate_fn=Collator(tokenizer), generator=torch.Generator().manual_seed(args.seed))
        model, optimizer, loader, held_out = accelerator.prepare(
            model,
            muon or torch.optim.AdamW(trained, lr=args.learning_rate, weight_decay=args.weight_decay),
            DataLoader(splits.train, args.per_device_train_batch_size, shuffle=True, **rows),
            DataLoader(splits.eval, 1, collate_fn=Collator(tokenizer)),
        )

    steps_an_epoch = math.ceil(len(loader) / args.gradient_accumulation_steps)
    num_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_an_epoch)
    scheduler = get_linear_schedule_with_warmup(optimizer, args.warmup_steps, num_steps)
    before = held_out_loss(accelerator, model, held_out)
    recipe.say(f"Held-out loss before training: {before:.4f}")

    model.train()
    steps = islice(steps_of(loader, args.gradient_accumulation_steps), num_steps)
    for microbatches in (bar := tqdm(steps, total=num_steps, disable=not accelerator.is_main_process)):
        bar.set_postfix(loss=train_step(accelerator, model, microbatches), refresh=False)
        accelerator.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    model.save_pretrained(args.output_dir)  # on every rank: they gather the weights, and the first one writes
    if accelerator.is_main_process:
        tokenizer.save_pretrained(args.output_dir)
    after = held_out_loss(accelerator, model, held_out)
    recipe.show_samples(model, tokenizer, splits.sample_prompts, model_args.sample_tokens, accelerator.device)
    recipe.say(f"Held-out loss: {before:.4f} -> {after:.4f}. Saved to {args.output_dir}")


if __name__ == "__main__":
    main()
