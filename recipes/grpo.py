"""Teach a model to reach the right number, with TRL's GRPOTrainer. It takes any GRPOConfig flag.

accelerate launch --config configs/colo.yaml recipes/grpo.py --model NAME --data FILE --output_dir DIR

The data has prompts and answers, as for finetune.py. A completion earns 1 if its last number is the answer's last
number, and 0.2 if it ends within --max_completion_length.
"""

import re
from decimal import Decimal
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from colo_plugin import ColoPlugin, lazy_loading, recipe
from colo_plugin.data import DataArguments, load_supervised

DEFAULTS = dict(
    output_dir="out/grpo",
    learning_rate=5e-6,
    per_device_train_batch_size=8,
    per_device_eval_batch_size=8,
    gradient_accumulation_steps=2,
    num_generations=8,
    num_generations_eval=1,
    max_completion_length=64,
    logging_steps=10,
    save_total_limit=2,
)
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)")
REWARD_FOR_ENDING = 0.2


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def correct(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """Put your own check here. Each column of the data arrives as an argument."""
    return [float(last_number(text) == last_number(wanted)) for text, wanted in zip(completions, answer, strict=True)]


def as_questions(rows: Dataset, tokenizer: Any, max_length: int) -> Dataset:
    """The rows that have a prompt and a whole answer with a number, as text."""
    # The trainer tokenizes the prompt again, and may add the start token itself.
    adds_start = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id

    def decode(ids: list[int], labels: list[int]) -> dict[str, Any]:
        first = int(adds_start and ids[0] == tokenizer.bos_token_id)
        start = max((index + 1 for index, label in enumerate(labels) if label == -100), default=0)
        prompt = tokenizer.decode(ids[first:start], clean_up_tokenization_spaces=False)
        answer = tokenizer.decode(ids[start:], skip_special_tokens=True)
        is_usable = bool(prompt) and len(ids) < max_length and last_number(answer) is not None
        return {"prompt": prompt, "answer": answer, "is_usable": is_usable}

    decoded = rows.map(decode, input_columns=["input_ids", "labels"], remove_columns=rows.column_names)
    questions = decoded.filter(bool, input_columns="is_usable").remove_columns("is_usable")
    if not questions:
        raise ValueError("No row has a prompt and an answer with a number. Use other data, or edit `correct`.")
    if len(questions) < len(rows):
        recipe.say(f"dropped, no prompt, no number in the answer or cut at --max_length: {len(rows) - len(questions)}")
    return questions


def main() -> None:
    def ended(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [REWARD_FOR_ENDING * (ids[-1] in trainer.eos_token_ids) for ids in completion_ids]

    with recipe.plain_errors():
        model_args, data_args, args = recipe.parse_arguments(GRPOConfig, DataArguments, **DEFAULTS)
        tokenizer = recipe.load_tokenizer(model_args)
        splits = load_supervised(data_args, tokenizer)
        recipe.show_data(splits, data_args.dry_run)
        with args.main_process_first():  # the others then find its result in the cache
            train, held = (as_questions(rows, tokenizer, data_args.max_length) for rows in (splits.train, splits.eval))
        model = recipe.load_model(model_args)
        with lazy_loading():  # with --beta and without --lora, TRL loads a reference model
            trainer = GRPOTrainer(
                model=model,
                reward_funcs=[correct, ended],
                args=args,
                train_dataset=train,
                eval_dataset=held,
                processing_class=tokenizer,
                optimizers=(recipe.chosen_optimizer(model, model_args, args), None),
                plugins=[ColoPlugin()],  # the layout comes from the launch file, or else from the planner
            )

    before = trainer.evaluate()
    recipe.say(f"Held-out reward before training: {before['eval_reward']:.4f}")
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    after = trainer.evaluate()
    recipe.show_samples(trainer.model, tokenizer, splits.sample_prompts, model_args.sample_tokens, args.device)
    share = "eval_rewards/correct/mean"
    recipe.say(f"Held-out answers that are correct: {before[share]:.1%} -> {after[share]:.1%}")
    recipe.say(
        f"Held-out reward: {before['eval_reward']:.4f} -> {after['eval_reward']:.4f}. Saved to {args.output_dir}"
    )


if __name__ == "__main__":
    main()
