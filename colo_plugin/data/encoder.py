"""Turn examples into token ids and labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from .chat import Chat
from .report import DataError, Dropped, Report
from .shapes import Example
from .tokenized import IGNORED, Tokens, checked_tokens
from .turns import Messages


class Encoder:
    """Adds the start token that the tokenizer would, and the end token, each once."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        if tokenizer.eos_token_id is None:
            raise DataError("The tokenizer has no end token, so answers could never stop. Set tokenizer.eos_token.")
        self.tokenizer, self.max_length, self.end = tokenizer, max_length, tokenizer.eos_token_id
        bare, full = self._ids(["a"])[0], tokenizer(["a"])["input_ids"][0]
        self.start: list[int] = full[: full.index(bare[0])] if bare else []

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    @cached_property
    def vocab_size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    def encode(self, examples: list[Example], report: Report) -> list[list[Tokens] | Dropped]:
        """Give each example's tokens, one sequence for each answer, or the cause for dropping it."""
        ids = iter(self._ids([text for e in examples if not e.is_chat for text in (e.prompt, *e.answers)]))
        results: list[list[Tokens] | Dropped] = []
        for example in examples:
            notes: set[str] = set()
            try:
                results.append(self._sequences(example, ids, notes))
            except Dropped as cause:
                results.append(cause)
            else:
                report.add_notes(notes, example.where)
        return results

    def _sequences(self, example: Example, ids: Iterator[list[int]], notes: set[str]) -> list[Tokens]:
        if example.is_chat:
            return [self._conversation(example.prompt + turns, example, notes) for turns in example.answers]
        prompt = next(ids)
        if not example.token_lists:
            return [self._pair(prompt, next(ids)) for _ in example.answers]
        tokens = checked_tokens(example.token_lists, self.vocab_size, example.where, notes)
        if tokens[1][-2:] == [self.tokenizer.pad_token_id] * 2:
            notes.add("tokenized rows that train on padding (give them an attention_mask)")
        return [tokens]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self._call(texts)["input_ids"] if texts else []

    def _call(self, text: str | list[str], **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _started(self, ids: list[int], labels: list[int]) -> Tokens:
        if ids[: len(self.start)] == self.start:
            return ids, labels
        return self.start + ids, [IGNORED] * len(self.start) + labels

    def _pair(self, prompt: list[int], answer: list[int]) -> Tokens:
        if answer[-1:] != [self.end]:
            answer = [*answer, self.end]
        return self._started(prompt + answer, [IGNORED] * len(prompt) + answer)

    def _conversation(self, messages: Messages, example: Example, notes: set[str]) -> Tokens:
        if not self.tokenizer.is_fast:
            raise DataError(f"{example.where}: conversations need token offsets. Load a fast tokenizer.")
        notes.update(self.chat.omissions(messages, example))
        text = self.chat.text(messages, example)
        encoded = self._call(text, return_offsets_mapping=True)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        labels = [IGNORED] * len(ids)
        for start, end in self.chat.spans(messages, example, text):
            first = bisect_right(offsets, start, key=lambda offset: offset[1])
            last = bisect_left(offsets, end, key=lambda offset: offset[0])
            labels[first:last] = ids[first:last]
            # Each turn renders all before it, so stop where the row is cut anyway.
            if last > self.max_length:
                break
        # A model's own template writes whatever start token the model wants.
        return self._started(ids, labels) if self.chat.template else (ids, labels)
