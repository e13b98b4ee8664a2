"""Put the cells of one row together: a prompt and its answers, as text or as messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any

from .cells import as_filled_text, as_text, is_blank, is_empty, parsed, without_nulls
from .columns import unused
from .report import DataError, Dropped
from .tokenized import read_token_lists
from .tools import read_tools
from .turns import UNTRAINED_TURN, Messages, TurnReader, holds_turns


@dataclass
class Example:
    """Plain text has an empty prompt. A preference has two answers, the chosen one first."""

    where: str
    prompt: Any
    answers: list[Any]
    tools: list[Any] | None = None
    template_options: dict[str, Any] | None = None
    token_lists: dict[str, list[Any]] | None = None  # of a tokenized row, which has no prompt or answers
    is_rendered: bool = False  # a preference conversation that is handed on as text

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)

    @property
    def size(self) -> int:
        """A rough count of characters or tokens, for bounding batches."""
        if self.token_lists:
            return sum(map(len, self.token_lists.values()))
        if not self.is_chat:
            return len(self.prompt) + sum(map(len, self.answers))
        return sum(len(turn["content"]) + 16 for turns in (self.prompt, *self.answers) for turn in turns)


def num_shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that two sequences have in common."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass
class Row:
    """One record's cells and column names, by part. What is assumed or left out goes into `notes`."""

    where: str
    cells: dict[str, Any]
    names: dict[str, str]
    from_arrow: bool
    notes: set[str]

    def example(self, as_chat: bool, render_chat: bool) -> Example:
        cells = self.cells
        if "text" in cells:
            return Example(self.where, "", [as_filled_text(cells["text"], self.names["text"])])
        if "input_ids" in cells:
            return Example(self.where, "", [], token_lists=read_token_lists(cells))
        is_preference = "chosen" in cells
        outputs = ("chosen", "rejected") if is_preference else ("answer",)
        has_turns = [self._find_turns(part) for part in (*outputs, "prompt", "context") if part in cells]
        history = self._history()
        has_messages = "messages" in cells and not (is_preference and is_empty(cells["messages"]))
        # A preference set may repeat its chosen answer as `messages`, for supervised training.
        is_text = not any(has_turns) and not as_chat and "prompt" in cells
        if has_messages and is_preference and (is_text or not isinstance(parsed(cells["messages"]), list | dict)):
            self.notes.add(unused(self.names["messages"]))
            has_messages = False
        if as_chat or history or has_messages or any(has_turns):
            prompt, answers = self._messages(history, outputs, has_messages)
            example = Example(self.where, prompt, answers, self._tools(), self._template_options())
            self._check_turns(example)
            if is_preference:
                self._finish_preference(example, render_chat)
        else:
            example = Example(self.where, *self._texts(outputs))
        if is_preference and example.answers[0] == example.answers[1]:
            raise Dropped("chosen and rejected are the same")
        if is_preference and not example.prompt:
            raise Dropped("chosen and rejected share no prompt")
        return example

    def _find_turns(self, part: str) -> bool:
        """Whether a cell holds turns. A table's JSON cell is parsed if it does."""
        value = self.cells[part]
        if not isinstance(value, str):
            return isinstance(value, list) or holds_turns(value)
        if value.startswith(("[{", "[\n", "{")) and holds_turns(turns := parsed(value)) and self._fits(part, turns):
            self.cells[part] = turns
            self.notes.add("rows with JSON turns in a text cell, read as a conversation")
            return True
        return False

    def _fits(self, part: str, value: Any) -> bool:
        """Whether JSON turns continue the row. Otherwise they are its subject: a chat to summarize, or to write."""
        if part in ("chosen", "rejected") or "messages" in self.cells:
            return True
        if part == "context":
            return self.names[part] != "input"
        try:
            turns = TurnReader(self.names[part], self.from_arrow, set()).cell(value, "user")
        except DataError:
            return False
        if part == "prompt":
            return turns[-1]["role"] != "assistant" or holds_turns(self.cells.get("answer", self.cells.get("chosen")))
        prompt = self.cells["prompt"]
        return _opens_with_answer(turns) or holds_turns(parsed(prompt)) or _mentions(turns, str(prompt))

    def _reader(self, part: str) -> TurnReader:
        return TurnReader(self.names[part], self.from_arrow, self.notes)

    def _text(self, part: str) -> str:
        return as_text(self.cells[part], self.names[part]).strip() if part in self.cells else ""

    def _system(self) -> str:
        value = self.cells.get("system")
        if isinstance(value, list | dict) and value:
            turns = value if holds_turns(value) else [{"role": "system", "content": value}]
            return "\n\n".join(turn["content"] for turn in self._reader("system").cell(turns, "system")).strip()
        return "" if is_empty(value) else self._text("system")

    def _history(self) -> Messages:
        turns = []
        if not is_blank(value := self.cells.get("history")):
            turns = self._reader("history").conversation(value, may_be_empty=True)
        if holds_turns(context := self.cells.get("context")):
            turns += self._reader("context").conversation(context)
            self.cells["context"] = None
        return turns

    def _prompt_cell(self) -> Any:
        context = self._text("context")
        return f"{self._text('prompt')}\n\n{context}".lstrip() if context else self.cells.get("prompt")

    def _tools(self) -> list[Any] | None:
        name = self.names.get("tools", "")
        try:
            return read_tools(self.cells.get("tools"), name, self.from_arrow)
        except DataError:
            # `functions` may be those of a program, and few preference sets have tools.
            if name == "tools" and "chosen" not in self.cells:
                raise
            self.notes.add(unused(name))
            self.cells["tools"] = None
            return None

    def _template_options(self) -> dict[str, Any] | None:
        options = parsed(self.cells.get("options"))
        if not isinstance(options, dict) and not is_empty(options):
            raise DataError(f"'chat_template_kwargs' holds {options!r:.60}. Write it as a JSON object.")
        return None if is_empty(options) else without_nulls(options)

    def _texts(self, outputs: tuple[str, ...]) -> tuple[str, list[str]]:
        for part in ("tools", "options"):
            if not is_blank(self.cells.get(part)):
                self.notes.add(f"rows trained without their {self.names[part]!r} (pass --as_chat to use it)")
        system, cell, column = self._system(), self._prompt_cell(), self.names.get("prompt")
        answers = [as_filled_text(self.cells[part], self.names[part]) for part in outputs]
        if not column:
            # The prompt is the whole words that both answers start with.
            start = answers[0][: num_shared(*answers)]
            shared = max(0, start.rfind(" "), start.rfind("\n"))
            cell, answers = start[:shared], [answer[shared:] for answer in answers]
        prompt = as_filled_text(cell, column or "prompt")
        if column == "question":
            prompt = prompt.strip() + "\n"
        elif not prompt[-1].isspace() and not answers[0][0].isspace():
            prompt += "\n"
        return f"{system}\n\n{prompt}" if system else prompt, answers

    def _messages(
        self, history: Messages, outputs: tuple[str, ...], has_messages: bool
    ) -> tuple[Messages, list[Messages]]:
        if has_messages and outputs == ("answer",):
            prompt, answers = self._conversation()
        else:
            answers = [self._reader(part).cell(self.cells[part], "assistant") for part in outputs]
            prompt = self._prompt_before(answers[0], has_messages)
        if not all(any(turn["role"] == "assistant" for turn in answer) for answer in answers):
            raise Dropped("no assistant turn")
        # System turns stay first, wherever the other columns go.
        systems = _leading_systems(history) or _leading_systems(prompt)
        if not systems and _leading_systems(answers[0]) == _leading_systems(answers[-1]):
            systems = _leading_systems(answers[0])
        answers = [_without(systems, answer) for answer in answers]
        history, prompt = _without(systems, history), _without(systems, prompt)
        if (system := self._system()) and not systems and answers[0][0]["role"] != "system":
            systems = [{"role": "system", "content": system}]
        elif system and not _mentions(systems, system):
            self.notes.add(unused(self.names["system"]))
        is_repeated = (prompt + answers[0])[: len(history)] == history
        if history and history[-1:] == prompt[:1]:
            history = history[:-1]
        return systems + ([] if is_repeated else history) + prompt, answers

    def _check_turns(self, example: Example) -> None:
        for answer in example.answers:
            # What follows the last answer is never trained.
            for turn in dropwhile(lambda turn: turn["role"] != "assistant", reversed(example.prompt + answer)):
                if turn["role"] == "user" and not turn["content"].strip():
                    raise Dropped("an empty user turn")
        if example.tools and _mentions(_leading_systems(example.prompt), "<tools>"):
            self.notes.add("rows whose system turn lists tools too (--ignore_columns tools lists them once)")

    def _conversation(self) -> tuple[Messages, list[Messages]]:
        """`messages`, with a prompt column that opens it or an answer column that ends it."""
        turns = self._reader("messages").conversation(self.cells["messages"])
        prompt: Messages = []
        if self._adds_to("prompt", turns):
            given = self.cells["prompt"]
            is_history = isinstance(given, list) and holds_turns(given[-1]) and given[-1].get("role") == "assistant"
            if _opens_with_answer(turns) or is_history:
                prompt = self._reader("prompt").cell(given, "user")
                self.notes.add(f"rows whose {self.names['prompt']!r} was put before their messages")
            else:
                self.notes.add(unused(self.names["prompt"]))
        given = self.cells.get("answer")
        said = [turn["content"] for turn in turns if turn["role"] == "assistant"]
        is_answer = holds_turns(given) or not (is_empty(given) or isinstance(given, list | dict))
        if turns[-1]["role"] != "assistant" and is_answer and given not in said[-1:]:
            self.notes.add(f"rows whose {self.names['answer']!r} was put after their messages, and alone is trained")
            return prompt + turns, [self._reader("answer").cell(given, "assistant")]
        if self._adds_to("answer", turns):
            self.notes.add(unused(self.names["answer"]))
        return prompt, [turns]

    def _prompt_before(self, answer: Messages, has_messages: bool) -> Messages:
        if not _opens_with_answer(answer):
            # Some sets give the prompt in a column and again at the start of each answer.
            if isinstance(self.cells.get("prompt"), list) and self.cells["prompt"]:
                turns = self._reader("prompt").cell(self.cells["prompt"], "user")
                return [] if any(turn in answer for turn in turns if turn["role"] == "user") else turns
            parts = ("prompt", "context", "messages")
            self.notes.update(unused(self.names[part]) for part in parts if self._adds_to(part, answer))
            return []
        turns = self._reader("messages").conversation(self.cells["messages"]) if has_messages else []
        adds_prompt = "prompt" in self.cells and (not turns or self._adds_to("prompt", turns) or self._text("context"))
        if turns and turns[-1]["role"] == "assistant":
            if turns[-1]["content"] == answer[-1]["content"]:
                turns.pop()
            elif not adds_prompt:
                turns.pop()
                self.notes.add(f"pairs trained without the answer that ends their {self.names['messages']!r}")
        if adds_prompt:
            turns += self._reader("prompt").cell(self._prompt_cell(), "user")
        return turns

    def _adds_to(self, part: str, turns: Messages) -> bool:
        """Whether a cell says something that the turns do not."""
        value = self.cells.get(part)
        if holds_turns(value):
            return not all(_mentions(turns, turn["content"]) for turn in self._reader(part).cell(value, "user"))
        if part != "messages":
            turns = [turn for turn in turns if (turn["role"] == "assistant") == (part == "answer")]
        return not is_empty(value) and (isinstance(value, list | dict) or not _mentions(turns, self._text(part)))

    def _finish_preference(self, example: Example, render_chat: bool) -> None:
        """Keep only what reaches the trainer, and move the turns that both answers share into the prompt."""
        example.is_rendered = render_chat
        turns = [turn for turns in (example.prompt, *example.answers) for turn in turns]
        if not render_chat:
            if any("tool_calls" in turn for turn in turns):
                raise Dropped("tool calls in a preference (pass --render_chat to keep them)")
            lost = {key for turn in turns for key in turn} - {"role", "content", "weight"}
            lost |= {self.names[part] for part in ("tools", "options") if not is_blank(self.cells.get(part))}
            self.notes.update(f"pairs trained without their {key!r} (pass --render_chat to keep it)" for key in lost)
            example.tools = example.template_options = None
            for turn in turns:
                for key in lost:
                    turn.pop(key, None)
        for turn in turns:
            if turn.pop("weight", None) is not None:
                self.notes.discard(UNTRAINED_TURN)
                self.notes.add(unused("weight"))
        chosen, rejected = example.answers
        shared = num_shared(chosen[:-1], rejected[:-1])
        example.prompt += chosen[:shared]
        example.answers = [chosen[shared:], rejected[shared:]]


def _leading_systems(turns: Messages) -> Messages:
    return list(takewhile(lambda turn: turn["role"] == "system", turns))


def _without(start: Messages, turns: Messages) -> Messages:
    return turns[len(start) :] if turns[: len(start)] == start else turns


def _opens_with_answer(turns: Messages) -> bool:
    return next((turn["role"] for turn in turns if turn["role"] != "system"), None) == "assistant"


def _mentions(turns: Messages, text: str) -> bool:
    return any(text.strip() in turn["content"] for turn in turns)
