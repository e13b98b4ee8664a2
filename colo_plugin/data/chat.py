"""Render a conversation and find the characters that the assistant wrote."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from .marks import ESSENTIAL, mark
from .report import DataError, Dropped
from .shapes import Example, num_shared
from .tools import arguments_object
from .turns import REASONING, Messages, Turn

_PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}:{{ '\\n' + m.content }}"
    "{{ eos_token if m.role == 'assistant' and not m.content.endswith(eos_token) else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_TRIAL = Example("a trial conversation", [], [])
_QUESTION = {"role": "user", "content": "?"}
_MOST_OUTLINES = 4096


class Chat:
    """The tokenizer's chat template, or a plain one for a base model that has none."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.template = None if tokenizer.chat_template else _PLAIN
        # A turn often ends in another token than the end token, so ask the template.
        turns = [_QUESTION, {"role": "assistant", "content": "@@"}] * 2
        tails = self.render(turns, _TRIAL).split("@@")[1:]
        closers = {token for token in tokenizer.get_added_vocab() for tail in tails if tail.lstrip().startswith(token)}
        self.closer = re.compile("|".join(map(re.escape, sorted({tokenizer.eos_token, *filter(str.strip, closers)}))))
        self.closes_turns = bool(tails and self.closer.search(tails[0]))
        self._omitted: dict[Any, set[str]] = {}

    @cached_property
    def _reasoning_key(self) -> str:
        keys = (key for key in REASONING if "@@" in self._try({"role": "assistant", "content": "!", key: "@@"}))
        return next(keys, REASONING[0])

    @cached_property
    def _argument_types(self) -> tuple[type, ...]:
        """Most templates take a call's arguments as an object, and would escape a string. Some need the string."""

        def written(arguments: Any) -> str:
            call = {"id": "a" * 9, "type": "function", "function": {"name": "act", "arguments": arguments}}
            return self._try({"role": "assistant", "content": "", "tool_calls": [call]})

        text, from_object = '{"key":  "@@"}', written({"key": "@@"})
        if text not in written(text):
            return (dict,)
        return (str, dict) if "@@" in from_object and "{'key'" not in from_object else (str,)

    def _try(self, answer: Turn) -> str:
        try:
            return self._apply([_QUESTION, answer], _TRIAL, prompting=False)
        except DataError:
            return ""

    def _adapted(self, turn: Turn) -> Turn:
        """The turn with its reasoning and its calls as this template reads them."""
        if len(turn) == 2:
            return turn
        turn = {self._reasoning_key if key == "reasoning_content" else key: value for key, value in turn.items()}
        if "tool_calls" in turn:
            turn["tool_calls"] = [call | {"function": self._function(call["function"])} for call in turn["tool_calls"]]
        return turn

    def _function(self, function: dict[str, Any]) -> dict[str, Any]:
        given = function["arguments"]
        arguments = arguments_object(given)
        if str in self._argument_types and isinstance(given, str) and given.lstrip().startswith(('{"', "{\n", "{ ")):
            return function
        if dict in self._argument_types:
            return function | {"arguments": arguments}
        return function | {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)}

    def render(self, messages: Messages, example: Example, prompting: bool = False) -> str:
        return self._apply([self._adapted(turn) for turn in messages], example, prompting)

    def _apply(self, messages: Messages, example: Example, prompting: bool) -> str:
        options = {"tools": example.tools, **(example.template_options or {})}
        options |= {"chat_template": self.template, "add_generation_prompt": prompting, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template may raise anything
            raise DataError(
                f"{example.where}: the chat template rejects this conversation ({error}). "
                "Change its turns, or give the tokenizer another template."
            ) from error

    def omissions(self, messages: Messages, example: Example) -> list[str]:
        """Say what the template leaves out. Drop a conversation that makes no sense without it."""
        marked, marks = mark(messages)
        # What a template writes depends on a conversation's outline, so each outline is rendered once.
        outline = (*marks.items(), bool(example.tools), repr(example.template_options))
        if (omitted := self._omitted.get(outline)) is None:
            text = self.render(marked, example)
            omitted = {what for sign, what in marks.items() if sign not in text}
            if example.tools and self._is_same_without_tools(marked, example, text):
                omitted.add("tools")
            if len(self._omitted) < _MOST_OUTLINES:
                self._omitted[outline] = omitted
        if essential := omitted & ESSENTIAL:
            raise Dropped(f"the chat template omits {min(essential)}")
        return [f"rows whose {what} the chat template omits" for what in omitted]

    def _is_same_without_tools(self, messages: Messages, example: Example, text: str) -> bool:
        try:
            return self.render(messages, replace(example, tools=None)) == text
        except DataError:
            return False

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
            first, end = self._locate(messages[: index + 1], example, text, start, index == len(messages) - 1)
            if index >= len(example.prompt) and message.get("weight") != 0:
                yield start if stable else first, end

    def _locate(self, messages: Messages, example: Example, text: str, start: int, is_last: bool) -> tuple[int, int]:
        """Where the last of `messages` has its first words in `text`, and where it ends."""
        turn = messages[-1]
        answer, reasoning = _visible(turn), _reasoning(turn)
        # The answer may occur in the reasoning, which some templates close like a turn.
        closer = self.closer.search(text, start)
        thought = text.find(reasoning, start, closer.start() if closer else None) if reasoning else -1
        if thought >= 0 and text.find(answer, thought + len(reasoning)) < 0:
            thought = -1  # it is omitted, and the answer quotes it
        after = start if thought < 0 else thought + len(reasoning)
        if (found := text.find(answer, after)) < 0:
            raise Dropped("the chat template changes or omits an answer")
        end, limit = found + len(answer), len(text)
        if calls := turn.get("tool_calls"):
            # A call may end in a token of its own, and the tool's result must not be trained.
            so_far = self.render(messages, example).rstrip()
            if not is_last and text.startswith(so_far):
                limit = len(so_far)
            find = text.rfind if is_last or limit < len(text) else text.find
            end = max(end, find(calls[-1]["function"]["name"], after, limit))
        if (self.closes_turns or is_last) and (closer := self.closer.search(text, end, limit)):
            # A short answer may also occur in its turn's heading.
            found, end = text.rfind(answer, after, closer.start()) if answer else start, closer.end()
        elif calls and (is_last or limit < len(text)):
            end = limit
        return found if thought < 0 else thought, end


def _reasoning(turn: Turn) -> str:
    inline = turn["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    return turn.get("reasoning_content", inline).strip()


def _visible(message: Turn) -> str:
    """The part of a turn that templates keep: they may trim it and remove its reasoning."""
    return message["content"].rpartition("</think>")[2].strip()
