"""Bring records of every shape to one form: a prompt and its answers, as text or as messages."""

import ast
import json
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from .arguments import DataArguments
from .columns import Record, find_columns, fold
from .report import DataError, Dropped, Report, too_large
from .textfile import SURROGATE

Messages = list[dict[str, Any]]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_EXTRAS = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking")


@dataclass
class Example:
    """Plain text has an empty prompt. A preference has two answers, the chosen one first."""

    where: str
    prompt: Any
    answers: list[Any]
    tools: list[Any] | None = None

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)

    @property
    def size(self) -> int:
        """A rough count of characters or tokens, for bounding batches."""
        if not self.is_chat:
            return len(self.prompt) + sum(map(len, self.answers))
        return sum(len(turn["content"]) + 16 for turns in (self.prompt, *self.answers) for turn in turns)


def read_examples(
    records: Iterator[Record], args: DataArguments, report: Report, preferences: bool
) -> Iterator[Example]:
    # The first row may lack a key that the others have.
    head = list(islice(records, 64))
    if not head:
        return
    columns = find_columns((name for _, row in head for name in row), args, preferences, head[0][0])
    for where, row in chain(head, records):
        folded = {fold(name): value for name, value in row.items()}
        cells = {part: folded.get(name) for part, name in columns.items()}
        if sum(len(str(cell)) for cell in cells.values() if cell) > args.max_record_chars:
            raise too_large(where, args.max_record_chars)
        try:
            example = _example(where, cells, columns, args.as_chat)
        except Dropped as cause:
            report.add(f"dropped, {cause}", where)
        except DataError as error:
            raise DataError(f"{where}: {error}") from None
        else:
            if any(answer in ("null", "NULL", "NaN", "nan") for answer in example.answers):
                report.add("kept as text, the word null or NaN", where)
            yield example


def num_shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that two sequences have in common."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _example(where: str, cells: dict[str, Any], columns: dict[str, str], as_chat: bool) -> Example:
    if "text" in cells:
        return Example(where, "", [_filled(cells["text"], columns["text"])])
    if "messages" in cells:
        cells["messages"] = _parsed(cells["messages"], columns["messages"])
    outputs = {columns[part]: cells[part] for part in ("messages", "answer", "chosen", "rejected") if part in cells}
    system, context = (_text(cells.get(part), columns.get(part, "")).strip() for part in ("system", "context"))
    prompt, column = cells.get("prompt"), columns.get("prompt", "")
    if context:
        prompt = f"{_text(prompt, column).strip()}\n\n{context}".lstrip()
    if as_chat or any(isinstance(cell, list) for cell in (prompt, *outputs.values())):
        tools = _parsed(cells.get("tools"), "tools") or None
        example = Example(where, *_as_messages(system, prompt, column, outputs), tools)
    else:
        example = Example(where, *_as_text(system, prompt, column, outputs))
    if len(outputs) == 2 and example.answers[0] == example.answers[1]:
        raise Dropped("chosen and rejected are the same")
    if len(outputs) == 2 and not example.prompt:
        raise Dropped("chosen and rejected share no prompt")
    return example


def _as_messages(system: str, cell: Any, column: str, outputs: dict[str, Any]) -> tuple[Messages, list[Messages]]:
    answers = [_messages(value, "assistant", name) for name, value in outputs.items()]
    if not all(any(turn["role"] == "assistant" for turn in answer) for answer in answers):
        raise Dropped("no assistant turn")
    # Some sets give the prompt in a column and again at the start of each answer.
    prompt = _messages(cell, "user", column) if column and answers[0][0]["role"] == "assistant" else []
    if system and (prompt or answers[0])[0]["role"] != "system":
        prompt.insert(0, {"role": "system", "content": system})
    shared = num_shared(answers[0][:-1], answers[1][:-1]) if len(answers) == 2 else 0
    return prompt + answers[0][:shared], [answer[shared:] for answer in answers]


def _as_text(system: str, cell: Any, column: str, outputs: dict[str, Any]) -> tuple[str, list[str]]:
    answers = [_filled(value, name) for name, value in outputs.items()]
    if not column:
        # The prompt is the whole words that both answers start with.
        start = answers[0][: num_shared(*answers)]
        shared = max(0, start.rfind(" "), start.rfind("\n"))
        cell, answers = start[:shared], [answer[shared:] for answer in answers]
    prompt = _filled(cell, column or "prompt")
    if column == "question":
        prompt = prompt.strip() + "\n"
    elif not prompt[-1].isspace() and not answers[0][0].isspace():
        prompt += "\n"
    return f"{system}\n\n{prompt}" if system else prompt, answers


def _filled(value: Any, column: str) -> str:
    if not (text := _text(value, column)).strip():
        raise Dropped(f"empty {column!r}")
    return text


def _text(value: Any, column: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and SURROGATE.search(value):
            raise DataError(f"{column!r} holds half of a \\u surrogate pair, as a cut emoji leaves. Remove it.")
        return unicodedata.normalize("NFC", value)
    if isinstance(value, list | dict | bytes):
        raise DataError(f"{column!r} holds {value!r:.60}, not text. Turn it into text, or name another column.")
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _parsed(value: Any, column: str) -> list[Any]:
    """A table holds a list as JSON or, from pandas, as a Python literal."""
    if isinstance(value, list) or not (text := _text(value, column).strip()):
        return value if isinstance(value, list) else []
    for parse in (json.loads, ast.literal_eval):
        try:
            if isinstance(parsed := parse(text), list):
                return parsed
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    raise DataError(f"{column!r} holds {text!r:.60}, not a list. Write it as a JSON list, or name another column.")


def _messages(value: Any, role: str, column: str) -> Messages:
    turns = value if isinstance(value, list) else [{"role": role, "content": value}]
    messages = [_message(turn, column) for turn in turns]
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        raise Dropped(f"empty {column!r}")
    if any(m["role"] == "assistant" and not m["content"].strip() and "tool_calls" not in m for m in messages):
        raise Dropped("an empty assistant turn")
    return messages


def _message(turn: Any, column: str) -> dict[str, Any]:
    keys = {fold(str(key)): value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role = keys.get("role", keys.get("from"))
    if role is None:
        raise DataError(f'{column!r} holds {turn!r:.60}, not a turn. Write turns as {{"role": ..., "content": ...}}.')
    if fold(str(role)) not in _ROLES:
        raise DataError(f"the role {role!r} is unknown. Use one of {', '.join(_ROLES)}.")
    content = keys.get("content", keys.get("value", keys.get("text")))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), column) for part in content)
    extras = {key: keys[key] for key in _EXTRAS if keys.get(key)}
    return {"role": _ROLES[fold(str(role))], "content": _text(content, column), **extras}
