"""What the scripts in recipes/ share: their flags, loading the model, and what they print."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, HfArgumentParser, set_seed
from transformers.utils.logging import disable_progress_bar

from colo_plugin.engine.muon import MuonWithAdamW
from colo_plugin.hf.bootstrap.loading import lazy_loading
from colo_plugin.hf.models.quantization import QLORA, four_bit_options

SECONDS_FOR_FIRST_RANK = 10


def _flag(default: Any, text: str, **options: Any) -> Any:
    return field(default=default, metadata={"help": text, **options})


@dataclass
class ModelArguments:
    model: str = _flag("HuggingFaceTB/SmolLM2-135M", "A hub name or a folder.")
    dtype: str | None = _flag(
        None, "The weights' type. Default: bfloat16 with --bf16, otherwise float32.", choices=["float32", "bfloat16"]
    )
    lora: bool = _flag(False, "Train and save LoRA adapters only.")
    lora_rank: int = _flag(16, "The adapters' rank. Their alpha is twice that.")
    lora_modules: list[str] | None = field(default=None, metadata={"help": "Default: every linear layer but the head."})
    sample_tokens: int = _flag(32, "The length of the sample generations at the end. 0 skips them.")
    load_in_4bit: bool = _flag(False, "QLoRA: --lora, on a base that is quantized to NF4 or is stored in 4 bits.")
    muon: bool = _flag(False, "Train the hidden matrices with Muon, and the embeddings, head and vectors with AdamW.")


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Print once for the whole job."""
    if _is_first_rank():
        print(text, flush=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    """End the process with a user's mistake as a message, not a traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # If the first rank has the same error, the launcher ends this one meanwhile, and it is shown once.
            time.sleep(SECONDS_FOR_FIRST_RANK)
        sys.exit(f"error: {error}")


def parse_arguments(training: type, data: type, **defaults: Any) -> tuple[ModelArguments, Any, Any]:
    """The command line as `ModelArguments`, `data` and `training`. A flag that two of them have goes to both."""
    kinds = (ModelArguments, data, training)
    parser = HfArgumentParser(kinds, conflict_handler="resolve", description=sys.modules["__main__"].__doc__)
    parser.set_defaults(**defaults | {"num_train_epochs": 1.0, "bf16": None, "fp16": None})
    parser.set_defaults(dataloader_pin_memory=torch.cuda.is_available())
    given = parser.parse_args()
    if given.lora or given.load_in_4bit:
        parser.set_defaults(lora=True)
        parser.set_defaults(learning_rate=10 * parser.get_default("learning_rate"))
    if given.data is None:  # a demonstration, which should be short and leave little on the disk
        parser.set_defaults(num_train_epochs=0.33)
        if getattr(given, "save_steps", None) == parser.get_default("save_steps"):
            parser.set_defaults(save_strategy="no")
    flags = vars(parser.parse_args())
    flags |= pick_precision(flags["bf16"], flags["fp16"], flags.get("use_cpu", False))
    flags["dtype"] = flags["dtype"] or ("bfloat16" if flags["bf16"] else "float32")
    model, data_args, args = (kind(**{f.name: flags[f.name] for f in fields(kind) if f.init}) for kind in kinds)
    if model.load_in_4bit and not (find_spec("bitsandbytes") and find_spec("peft")):
        raise ValueError("--load_in_4bit needs bitsandbytes and peft. Install colo-plugin[qlora].")
    if model.lora and not find_spec("peft"):
        raise ValueError("--lora needs peft. Install colo-plugin[lora].")
    if model.lora_rank < 1:
        raise ValueError(f"--lora_rank is {model.lora_rank}. Use at least 1.")
    if os.path.isfile(args.output_dir):
        raise ValueError(f"--output_dir {args.output_dir} is a file. Name a folder.")
    set_seed(args.seed)
    return model, data_args, args


def pick_precision(bf16: bool | None, fp16: bool | None, use_cpu: bool) -> dict[str, bool]:
    """The flags decide, then the launch file, then the hardware."""
    if bf16 is not None or fp16 is not None:
        return {"bf16": bool(bf16), "fp16": bool(fp16)}
    # The launcher says "no" also when nobody asked, so only a flag can turn mixed precision off on a GPU.
    choice = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    use_cpu = use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if choice == "no" and torch.cuda.is_available() and not use_cpu:
        choice = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": choice == "bf16", "fp16": choice == "fp16"}


def load_tokenizer(args: ModelArguments) -> Any:
    try:
        AutoConfig.from_pretrained(args.model)  # its errors say more than the tokenizer's
        return AutoTokenizer.from_pretrained(args.model)
    except (ValueError, OSError) as error:
        raise ValueError(f"--model {args.model} cannot be loaded. Give a hub name or a folder.\n{error}") from error


def show_data(splits: Any, dry_run: bool) -> None:
    """Print the token counts. A dry run also prints the first rows, and ends here."""
    say(f"{splits.preview()}\n\n{splits.summary()}" if dry_run else splits.summary())
    if dry_run:
        sys.exit(0)


def load_model(args: ModelArguments) -> Any:
    """The weights stay in their files until the plugin gives each rank its part."""
    if not _is_first_rank():
        disable_progress_bar()
    options = {"dtype": getattr(torch, args.dtype or "float32")}
    if args.load_in_4bit and four_bit_options(AutoConfig.from_pretrained(args.model), True) is QLORA:
        options["quantization_config"] = BitsAndBytesConfig(**QLORA, bnb_4bit_compute_dtype=options["dtype"])
    with lazy_loading():
        model = AutoModelForCausalLM.from_pretrained(args.model, **options)
    if not (args.lora or args.load_in_4bit):
        return model
    from peft import LoraConfig, get_peft_model

    modules = args.lora_modules or "all-linear"
    config = LoraConfig(task_type="CAUSAL_LM", r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules=modules)
    return get_peft_model(model, config)


def chosen_optimizer(model: Any, model_args: ModelArguments, args: Any) -> torch.optim.Optimizer | None:
    """The one that --muon asks for. `None` leaves the choice to --optim."""
    if not model_args.muon:
        return None
    if getattr(args, "optim", "adamw_torch") not in ("adamw_torch", "adamw_torch_fused"):
        raise ValueError("--muon and --optim each choose the optimizer. Give only one of them.")
    betas = (getattr(args, "adam_beta1", 0.9), getattr(args, "adam_beta2", 0.999))
    eps = getattr(args, "adam_epsilon", 1e-8)
    return MuonWithAdamW(model, args.learning_rate, args.weight_decay, betas=betas, eps=eps)


def show_samples(model: Any, tokenizer: Any, prompts: Sequence[list[int]], length: int, device: torch.device) -> None:
    """Continue each prompt greedily. Every rank calls it."""
    model.eval()
    # The data ends answers with the tokenizer's end token, which the model's own list may lack.
    known = model.generation_config.eos_token_id
    ends = [
        end for end in (tokenizer.eos_token_id, *(known if isinstance(known, list) else [known])) if end is not None
    ]
    options = {"do_sample": False, "use_cache": True} | (
        {"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {}
    )
    limit = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
    for number, prompt in enumerate(prompts, 1):
        if (room := min(length, limit - len(prompt))) > 0:
            ids = torch.tensor([prompt], device=device)
            output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, **options)
            answer = tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
            say(f"--- sample {number}, the model wrote [[this]] ---\n{tokenizer.decode(prompt)}[[{answer}]]")
