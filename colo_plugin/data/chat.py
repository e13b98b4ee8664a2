"""Render a conversation and find the characters that the assistant wrote."""

import re
from collections.abc import Iterator
from typing import Any

from .examples import Example, Messages, num_shared
from .report import DataError, Dropped

_PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}:{{ '\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' and not m.content.endswith(eos_token) else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


class Chat:
    """The tokenizer's chat template, or a plain one for a base model that has none."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.template = None if tokenizer.chat_template else _PLAIN
        # A turn often ends in another token than the end token, so ask the template.
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@@"}] * 2
        tails = self.render(turns, Example("a trial conversation", [], [])).split("@@")[1:]
        closers = {token for token in tokenizer.get_added_vocab() for tail in tails if tail.lstrip().startswith(token)}
        self.closer = re.compile("|".join(map(re.escape, sorted({tokenizer.eos_token, *filter(str.strip, closers)}))))
        self.closes_turns = bool(tails and self.closer.search(tails[0]))

    def render(self, messages: Messages, example: Example, prompting: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, example.tools, chat_template=self.template, add_generation_prompt=prompting, tokenize=False
            )
        except Exception as error:  # a template may raise anything
            raise DataError(
                f"{example.where}: the chat template rejects this conversation ({error}). "
                "Change its turns, or give the tokenizer another template."
            ) from error

    def text(self, messages: Messages, example: Example) -> str:
        """The whole conversation, closed by the end token if its template leaves the last answer open."""
        text = self.render(messages, example)
        answer = _visible(messages[-1]) if messages[-1]["role"] == "assistant" else ""
        is_open = answer and not self.closer.search(text, text.rfind(answer) + 1)
        return text + self.tokenizer.eos_token if is_open else text

    def spans(self, messages: Messages, example: Example, text: str) -> Iterator[tuple[int, int]]:
        """Yield each answer's range in `text`, with the token that closes it."""
        end = 0
        for index, message in enumerate(messages):
            # A greeting that opens a conversation answers nothing.
            if message["role"] != "assistant" or index == 0:
                continue
            prompt = self.render(messages[:index], example, prompting=True)
            start, stable = len(prompt), text.startswith(prompt)
            if not stable:
                # Some templates rewrite earlier turns once a later one exists.
                asked = _visible(messages[index - 1])
                start = max(num_shared(prompt, text), text.find(asked, end) + len(asked))
            answer = _visible(message)
            if (found := text.find(answer, start)) < 0:
                raise Dropped("the chat template changes or omits an answer")
            end = found + len(answer)
            if (self.closes_turns or index == len(messages) - 1) and (closer := self.closer.search(text, end)):
                if not text[start : closer.start()].strip():
                    raise Dropped("the chat template omits tool calls")
                # A short answer may also occur in its turn's heading.
                found, end = text.rfind(answer, start, closer.start()) if answer else start, closer.end()
            start = start if stable else found
            if index >= len(example.prompt):
                yield start, end


def _visible(message: dict[str, Any]) -> str:
    """The part of a turn that templates keep: they may trim it and remove its reasoning."""
    return message["content"].rpartition("</think>")[2].strip()
