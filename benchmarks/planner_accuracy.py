"""The planner's predicted peak beside the emulated device's measured one, over pairs of model and layout.

python -m benchmarks.planner_accuracy
"""

import json
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from colo_plugin import ColoPlugin
from colo_plugin.check.forking import run_forked

LENGTH, VOCABULARY = 192, 4000
SIZES = dict(vocab_size=VOCABULARY, hidden_size=192, num_hidden_layers=4, num_attention_heads=6, pad_token_id=0)
MODELS = {
    "llama": dict(intermediate_size=512, num_key_value_heads=2),
    "qwen3": dict(intermediate_size=640, num_key_value_heads=3, head_dim=32, tie_word_embeddings=True),
    "mixtral": dict(intermediate_size=256, num_key_value_heads=2, num_local_experts=4),
    "gpt_neox": dict(intermediate_size=768),
}
LAYOUTS = [dict(tp_degree=2), dict(pp_degree=2), dict(zero_stage=1), dict(zero_stage=3)]


def train(model, layout, folder):
    ids = torch.randint(3, VOCABULARY, (16, LENGTH), generator=torch.Generator().manual_seed(0))
    args = TrainingArguments(
        str(folder), use_cpu=True, max_steps=2, per_device_train_batch_size=1, gradient_accumulation_steps=2,
        save_strategy="no", report_to=[],
    )  # fmt: skip
    plugin = ColoPlugin(**layout, device_memory="8GiB")
    trainer = Trainer(model, args, train_dataset=[{"input_ids": x, "labels": x} for x in ids], plugins=[plugin])
    trainer.train()
    return json.loads((folder / "colo_memory.json").read_text()) if trainer.is_world_process_zero() else None


def main():
    torch.set_num_threads(1)
    print("| Model | Layout | Predicted MiB | Measured MiB | Error |\n|---|---|---|---|---|")
    for family, sizes in MODELS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | sizes))
        for layout in LAYOUTS:
            report = run_forked(2, partial(train, model, layout), 300)[0]
            predicted = report["predicted"]["peak_device_bytes"] / 2**20
            measured = max(rank["peak_device_bytes"] for rank in report["ranks"]) / 2**20
            print(f"| {family} | {layout} | {predicted:.1f} | {measured:.1f} | {predicted / measured - 1:+.1%} |")


if __name__ == "__main__":
    main()
