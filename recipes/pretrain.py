"""Continue pre-training on plain text, with documents packed into rows of --max_length tokens.

accelerate launch --config configs/colo.yaml recipes/pretrain.py --model NAME --data FILE --output_dir DIR

--streaming tokenizes while it trains, for --max_steps. --isolate_documents keeps a row's documents apart.
"""

from transformers import Trainer, TrainingArguments

from colo_plugin import ColoPlugin, recipe
from colo_plugin.data import Collator, DataArguments, load_packed

DEFAULTS = dict(
    output_dir="out/pretrain",
    learning_rate=5e-5,
    warmup_steps=0.03,  # a share of all steps
    lr_scheduler_type="cosine",
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    gradient_accumulation_steps=4,
    logging_steps=10,
    save_total_limit=2,
    prediction_loss_only=True,
)


def main() -> None:
    with recipe.plain_errors():
        model_args, data_args, args = recipe.parse_arguments(TrainingArguments, DataArguments, **DEFAULTS)
        tokenizer = recipe.load_tokenizer(model_args)
        splits = load_packed(data_args, tokenizer)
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
