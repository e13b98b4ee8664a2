"""Everything that knows transformers, accelerate, peft or trl. Internal."""
