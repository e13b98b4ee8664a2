"""Fine-tune a language model on answers or conversations, in full or with --lora.

accelerate launch --config configs/colo.yaml recipes/finetune.py --model NAME --data FILE --output_dir DIR
"""

from transformers import Trainer, TrainingArguments

from colo_plugin import ColoPlugin
from colo_plugin.data import Collator, DataArguments, load_supervised
from colo_plugin.hf import recipe

DEFAULTS = dict(
    output_dir="out/finetune",
    learning_rate=5e-5,
    per_device_train_batch_size=8,
    logging_steps=10,
    save_total_limit=2,
    prediction_loss_only=True,
)


def main() -> None:
    with recipe.plain_errors():
        model_args, data_args, args = recipe.parse_arguments(TrainingArguments, DataArguments, **DEFAULTS)
        tokenizer = recipe.load_tokenizer(model_args)
        splits = load_supervised(data_args, tokenizer)
        recipe.show_data(splits, data_args.dry_run)
        model = recipe.load_model(model_args)
        trainer = Trainer(
            model=model,
            args=args,
            train_dataset=splits.train,
            eval_dataset=splits.eval,
            data_collator=Collator(tokenizer),
            processing_class=tokenizer,
            optimizers=(recipe.chosen_optimizer(model, model_args, args), None),
            plugins=[ColoPlugin()],  # the layout comes from the launch file, or else from the planner
        )

    before = trainer.evaluate()["eval_loss"]
    recipe.say(f"Held-out loss before training: {before:.4f}")
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    after = trainer.evaluate()["eval_loss"]
    recipe.show_samples(trainer.model, tokenizer, splits.sample_prompts, model_args.sample_tokens, args.device)
    recipe.say(f"Held-out loss: {before:.4f} -> {after:.4f}. Saved to {args.output_dir}")


if __name__ == "__main__":
    main()
