"""Turn a batch of examples into the rows that are stored."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from .encoder import Encoder
from .report import Dropped, Report
from .shapes import Example, num_shared
from .tokenized import IGNORED, Tokens

Kind = Literal["supervised", "packed", "preferences"]
# Pasted pages and terminal logs leave these. They look like nothing, but the model learns them.
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\xa0]")


def encode_rows(
    batch: list[Example], encoder: Encoder, report: Report, kind: Kind
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the columns of each example that has something to learn, and count the others."""
    for example, result in zip(batch, encoder.encode(batch, report), strict=True):
        try:
            if isinstance(result, Dropped):
                raise result
            row = _token_columns(result, example.where, encoder.max_length, report, kind)
        except Dropped as cause:
            report.add(f"dropped, {cause}", example.where)
            continue
        if example.is_chat and encoder.chat.template:
            report.add("conversations written as 'User:' and 'Assistant:', for lack of a template", example.where)
        elif not example.is_chat and example.prompt and encoder.tokenizer.chat_template:
            report.add("rows that do not use the chat template (pass --as_chat to use it)", example.where)
        if any(map(_INVISIBLE.search, _texts(example))):
            report.add("rows with no-break spaces or control characters, kept as they are", example.where)
        if kind == "packed":
            report.add("documents packed", example.where)
            if IGNORED in row["labels"][len(encoder.start) :]:
                report.add("packed rows whose prompts and masked tokens are trained too", example.where)
            if example.token_lists and row["input_ids"][-1] != encoder.end:
                report.add("tokenized rows that were given an end token", example.where)
                row = {name: [*values, encoder.end] for name, values in row.items()}
        if kind == "preferences":
            row |= _preference_columns(example, encoder)
        yield example.where, row


def _texts(example: Example) -> list[str]:
    parts = [example.prompt, *example.answers]
    return [turn["content"] for turns in parts for turn in turns] if example.is_chat else parts


def _token_columns(sequences: list[Tokens], where: str, max_length: int, report: Report, kind: Kind) -> dict[str, Any]:
    if kind == "packed":
        return {"input_ids": sequences[0][0], "labels": sequences[0][1]}
    row: dict[str, Any] = {}
    for prefix, (ids, labels) in zip(("", "rejected_"), sequences, strict=False):
        # Nothing predicts the first token.
        if max(labels[1:max_length], default=IGNORED) == IGNORED:
            cut = len(ids) > max_length
            raise Dropped(f"the prompt fills --max_length {max_length}" if cut else "no answer to learn")
        row |= {f"{prefix}input_ids": ids[:max_length], f"{prefix}labels": labels[:max_length]}
    if any(len(ids) > max_length for ids, _ in sequences):
        report.add(f"truncated to --max_length {max_length}", where)
    return row


def _preference_columns(example: Example, encoder: Encoder) -> dict[str, Any]:
    prompt, answers = example.prompt, example.answers
    if example.is_chat and not encoder.chat.template and not example.is_rendered:
        prompt, *answers = ([{key: m[key] for key in ("role", "content")} for m in ms] for ms in (prompt, *answers))
    else:
        if example.is_chat:
            prompt = encoder.chat.render(prompt, example, prompting=True)
            texts = [encoder.chat.render(example.prompt + answer, example) for answer in answers]
            # The generation prompt may hold more than the start of a finished turn does.
            prompt = prompt[: min(num_shared(prompt, text) for text in texts)]
            answers = [text[len(prompt) :].rstrip() for text in texts]
        # The trainer tokenizes text with special tokens, which would double a start token in the prompt.
        prompt = prompt.removeprefix(encoder.tokenizer.decode(encoder.start))
    return {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}
