"""Teach a model to prefer chosen answers to rejected ones, with TRL's DPOTrainer. It takes any DPOConfig flag.

accelerate launch --config configs/colo.yaml recipes/dpo.py --model NAME --data FILE --output_dir DIR
"""

from trl import DPOConfig, DPOTrainer

from colo_plugin import ColoPlugin, recipe
from colo_plugin.data import DataArguments, load_preferences

DEFAULTS = dict(
    output_dir="out/dpo",
    learning_rate=1e-6,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=4,
    logging_steps=10,
    save_total_limit=2,
)


def main() -> None:
    with recipe.plain_errors():
        model_args, data_args, args = recipe.parse_arguments(DPOConfig, DataArguments, **DEFAULTS)
        tokenizer = recipe.load_tokenizer(model_args)
        splits = load_preferences(data_args, tokenizer)
        recipe.show_data(splits, data_args.dry_run)
        model = recipe.load_model(model_args)
        trainer = DPOTrainer(
            model=model,
            # With LoRA, the reference is the same model with its adapters off.
            ref_model=None if model_args.lora or args.precompute_ref_log_probs else recipe.load_model(model_args),
            args=args,
            train_dataset=splits.train,
            eval_dataset=splits.eval,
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
