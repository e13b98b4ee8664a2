"""Read the turns of a conversation, as OpenAI, Anthropic, ShareGPT and other formats write them."""

import json
from typing import Any

from .cells import as_list, as_number, as_text, is_empty, parsed, without_nulls
from .columns import fold, unused
from .report import DataError, Dropped
from .tools import read_calls

# A turn has `role` and `content`. It may have `tool_calls`, `tool_call_id`, `name`, `reasoning_content`, and a
# `weight` of 0 if it is not trained.
Turn = dict[str, Any]
Messages = list[Turn]

UNTRAINED_TURN = "rows with an assistant turn that is not trained, by its weight or flag"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "function-call", "tool_call", "tool_calls"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "function-response", "tool_response", "tool_result"), "tool"),
}
_CONTENT = ("content", "value", "text", "parts", "refusal")
REASONING = ("reasoning_content", "thinking", "reasoning")
_WEIGHTS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight", "loss_scale")
_MEDIA = ("image", "audio", "video", "file", "document")
# One exchange as one object.
_EXCHANGES = (
    ("user", "assistant"),
    ("user", "bot"),
    ("human", "assistant"),
    ("human", "gpt"),
    ("prompt", "response"),
    ("query", "response"),
    ("question", "answer"),
    ("input", "output"),
    ("instruction", "output"),
)


def holds_turns(value: Any) -> bool:
    """Whether a cell is one turn, or a list that starts with one."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    return str(first.get("role") or first.get("from")).casefold() in _ROLES and not first.keys().isdisjoint(_CONTENT)


def holds_history(value: Any) -> bool:
    """Whether a cell holds turns, or whole exchanges of a question and its answer."""
    value = parsed(value)
    items = [parsed(item) for item in value] if isinstance(value, list) else [value]
    if not items or not isinstance(value, list | dict):
        return False
    if isinstance(first := items[0], dict):
        keys = {fold(str(key)) for key in first}
        has_roles = not keys.isdisjoint(("role", "from")) and not keys.isdisjoint(_CONTENT)
        return has_roles or any(keys.issuperset(exchange) for exchange in _EXCHANGES)
    if isinstance(first, list | tuple):
        return len(first) == 2 and (holds_turns(first[0]) or all(isinstance(text, str) for text in first))
    return len(items) % 2 == 0 and all(isinstance(item, str) for item in value)


class TurnReader:
    """Reads one column of one row. What it changes or cannot honour goes into `notes`."""

    def __init__(self, column: str, from_arrow: bool, notes: set[str]) -> None:
        self.column = column
        self.from_arrow = from_arrow
        self.notes = notes

    def cell(self, value: Any, role: str) -> Messages:
        """A prompt or an answer: turns, or the text of one turn of `role`."""
        if not isinstance(value, list | dict):
            value = [{"role": role, "content": value}]
        return self._checked(as_list(value, self.column))

    def conversation(self, value: Any, may_be_empty: bool = False) -> Messages:
        """Turns, exchanges of a question and its answer, or texts that alternate."""
        value = parsed(value)
        # `datasets` stores a `Sequence` of objects as an object of lists.
        if isinstance(value, dict) and isinstance(roles := value.get("role", value.get("from")), list):
            lists = {key: items for key, items in value.items() if isinstance(items, list) and len(items) == len(roles)}
            value = [dict(zip(lists, items, strict=True)) for items in zip(*lists.values(), strict=True)]
        turns: list[Any] = []
        for item in as_list(value, self.column):
            if isinstance(item, str) and not holds_turns(parsed(item)):
                turns.append({"role": ("user", "assistant")[len(turns) % 2], "content": item})
                self.notes.add(f"rows whose {self.column!r} has no roles, read as user and assistant in turn")
            else:
                turns += self._exchange(parsed(item))
        return self._checked(turns) if turns or not may_be_empty else []

    def _exchange(self, item: Any) -> list[Any]:
        if item in (["", ""], ("", "")):  # a placeholder, which gives Arrow the column's type
            return []
        if isinstance(item, list | tuple) and len(item) == 2:
            if holds_turns(item[0]):
                return list(item)
            if item[0] in ("system", "user", "human", "assistant", "gpt"):
                return [{"role": item[0], "content": item[1]}]
            return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        if isinstance(item, dict) and "role" not in item and "from" not in item:
            keys = {fold(str(key)): value for key, value in item.items()}
            for question, answer in _EXCHANGES:
                if question in keys and answer in keys:
                    system = [{"role": "system", "content": text}] if (text := keys.pop("system", None)) else []
                    asked = {"role": "user", "content": keys.pop(question)}
                    return [*system, asked, {"role": "assistant", "content": keys.pop(answer), **keys}]
        return [item]

    def _checked(self, items: list[Any]) -> Messages:
        turns: Messages = []
        for item in items:
            if _is_plain(item):
                turns.append({"role": item["role"], "content": as_text(item["content"], self.column)})
            else:
                self._append(item, turns)
        empty = [turn["role"] for turn in turns if not turn["content"].strip() and "tool_calls" not in turn]
        if len(empty) == len(turns):
            raise Dropped(f"empty {self.column!r}")
        if "assistant" in empty:
            raise Dropped("an empty assistant turn")
        return turns

    def _append(self, item: Any, turns: Messages) -> None:
        keys = {fold(str(k)): value for k, value in item.items() if value is not None} if isinstance(item, dict) else {}
        role = self._role(keys, item)
        content = next((keys.pop(key) for key in _CONTENT if not is_empty(keys.get(key))), None)
        turn: Turn = {"role": "assistant" if role == "call" else role, "content": ""}
        calls: list[Any] = []
        results: Messages = []
        if role == "call":
            calls = self._calls(content)
        elif isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
            results = self._read_parts(content, turn, calls)
        else:
            turn["content"] = self._result(content) if role == "tool" else as_text(content, self.column)
        if keys:
            calls += self._calls(keys.pop("tool_calls", None) or keys.pop("function_call", None))
            self._read_fields(keys, turn)
        if calls:
            turn["tool_calls"] = calls
        turns += results
        # ShareGPT gives the words before a call, and each parallel call, a turn of its own.
        last = turns[-1] if role == "call" and calls and turns else {}
        if last.get("role") == "assistant" and last.get("weight") == turn.get("weight"):
            turns[-1] = turn | last | {"tool_calls": last.get("tool_calls", []) + calls}
        elif not results or turn["content"].strip():
            turns.append(turn)

    def _role(self, keys: dict[str, Any], item: Any) -> str:
        name = keys.pop("role") if "role" in keys else keys.pop("from", None)
        if name is None:
            raise DataError(
                f'{self.column!r} holds {item!r:.60}, not a turn. Write turns as {{"role": ..., "content": ...}}.'
            )
        if (role := _ROLES.get(fold(str(name)))) is None:
            raise DataError(f"the role {name!r} is unknown. Use one of {', '.join(_ROLES)}.")
        return role

    def _calls(self, value: Any) -> list[dict[str, Any]]:
        return read_calls(value, self.column, self.from_arrow, self.notes)

    def _result(self, content: Any) -> str:
        """A tool may answer with an object."""
        if isinstance(content, list) and all(map(_is_part, content)):
            turn = {"content": ""}
            self._read_parts(content, turn, [])
            return turn["content"]
        if isinstance(content, list | dict):
            content = json.dumps(
                without_nulls(content) if self.from_arrow else content, ensure_ascii=False, default=str
            )
        return as_text(content, self.column)

    def _read_parts(self, parts: list[Any], turn: Turn, calls: list[Any]) -> Messages:
        """Add content parts to `turn` and `calls`, and return the tool results among them as turns."""
        results = []
        for part in parts:
            kind = str(part.get("type") or "text") if isinstance(part, dict) else ""
            text = next((part[key] for key in (kind, *_CONTENT) if kind and part.get(key) is not None), None)
            if kind == "tool_use":
                calls += self._calls(part)
            elif kind == "tool_result":
                identity = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
                results.append({"role": "tool", "content": self._result(text), **identity})
                if part.get("is_error"):
                    self.notes.add(unused("is_error"))
            elif kind in REASONING:
                turn["reasoning_content"] = turn.get("reasoning_content", "") + as_text(text, self.column)
            elif kind == "redacted_thinking":
                self.notes.add(unused(kind))
            elif any(word in kind for word in _MEDIA):
                raise Dropped("an image, audio, video or file part")
            elif kind in ("text", "input_text", "output_text", "refusal") and (text is not None or "type" in part):
                turn["content"] += as_text(text, self.column)
                self._note_unused({key: part[key] for key in part.keys() - {"type", kind, *_CONTENT}})
            else:
                raise DataError(
                    f"{self.column!r} holds {part!r:.60}, not text. "
                    'Write content as a string, or as parts like {"type": "text", "text": ...}.'
                )
        return results

    def _read_fields(self, keys: dict[str, Any], turn: Turn) -> None:
        turn |= {key: keys.pop(key) for key in ("tool_call_id", "name") if keys.get(key)}
        if reasoning := [keys.pop(key) for key in REASONING if isinstance(keys.get(key), str) and keys[key]]:
            turn["reasoning_content"] = as_text(reasoning[0], self.column)
        numbers = {key: number for key, value in keys.items() if (number := as_number(value)) is not None}
        weights = {key: numbers[key] for key in _WEIGHTS if key in numbers}
        # `mask` alone is not read: some sets mean "train" by it, and others "skip".
        if "masked" in numbers:
            weights["masked"] = float(not numbers["masked"])
        if isinstance(keys.get("label"), bool):
            weights["label"] = numbers["label"]
        if weights:
            self._weigh(turn, min(weights.values()))
        self._note_unused({key: keys[key] for key in keys.keys() - weights.keys()})

    def _weigh(self, turn: Turn, weight: float) -> None:
        if turn["role"] != "assistant":
            if weight > 0:
                self.notes.add("rows that give a weight to a user, system or tool turn, which is never trained")
        elif weight <= 0:
            turn["weight"] = 0
            self.notes.add(UNTRAINED_TURN)
        elif weight != 1:
            self.notes.add("rows with a turn weight other than 0 or 1, trained as 1")

    def _note_unused(self, fields: dict[str, Any]) -> None:
        self.notes.update(unused(str(key)) for key, value in fields.items() if not is_empty(value))


def _is_plain(item: Any) -> bool:
    """Most turns need no conversion, and one process reads them all."""
    if not isinstance(item, dict) or len(item) != 2:
        return False
    return item.get("role") in ("user", "assistant") and isinstance(item.get("content"), str)


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "output_text", "image", "image_url")
