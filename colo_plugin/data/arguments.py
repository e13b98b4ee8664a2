"""The command-line flags of the data loaders."""

from dataclasses import dataclass, field
from typing import Any

from .report import DataError


def _flag(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class DataArguments:
    """Where the data is and how to read it. Parse it with `HfArgumentParser`."""

    data: str | None = _flag(None, "A file, folder or hub name. Default: a small model-written set.")
    eval_data: str | None = _flag(None, "Held-out data, given like --data. Default: rows taken from --data.")
    eval_rows: int | None = _flag(None, "Rows to hold out of --data. Default: a tenth, from 1 to 32.")
    max_length: int = _flag(1024, "The most tokens in a row.")
    dry_run: bool = _flag(False, "Show the first rows and the token counts, then stop.")
    as_chat: bool = _flag(False, "Put prompt and answer columns through the chat template.")
    prompt_column: str | None = _flag(None, "The column with the prompt.")
    context_column: str | None = _flag(None, "The column with text that follows the prompt, like Alpaca's input.")
    answer_column: str | None = _flag(None, "The column with the answer.")
    text_column: str | None = _flag(None, "The column with plain text.")
    messages_column: str | None = _flag(None, "The column with a conversation.")
    chosen_column: str | None = _flag(None, "The column with the preferred answer.")
    rejected_column: str | None = _flag(None, "The column with the rejected answer.")
    encoding: str | None = _flag(None, "The files' encoding, such as cp1251. Default: detected.")
    separator: str | None = _flag(None, "A table's separator: one character, or 'tab'. Default: detected.")
    literal_quotes: bool = _flag(False, "Read quotes in a table as ordinary characters.")
    text_unit: str = _flag("line", "What makes one row of a text file: line, paragraph or file.")
    data_config: str | None = _flag(None, "The configuration of a hub data set.")
    data_split: str = _flag("train", "The split of --data, if it is a hub or saved data set.")
    eval_split: str = _flag("test", "The split of --eval_data, if it is a hub or saved data set.")
    max_record_chars: int = _flag(4_000_000, "A record with more characters than this is refused.")
    ignore_columns: str | None = _flag(None, "Columns to leave unread, with commas between, such as label,weight.")
    render_chat: bool = _flag(False, "Give preference conversations as text, which keeps tools and reasoning.")
    data_cache: str | None = _flag(None, "The folder for tokenized rows. Default: inside the cache of `datasets`.")
    streaming: bool = _flag(False, "Pre-training: tokenize --data while training, with no cache. Needs --max_steps.")
    isolate_documents: bool = _flag(False, "Pre-training: documents in a packed row do not attend to each other.")

    def __post_init__(self) -> None:
        if self.separator in ("tab", "\\t"):
            self.separator = "\t"
        rules = {
            "max_length": (self.max_length >= 2, "at least 2"),
            "eval_rows": (self.eval_rows is None or self.eval_rows >= 1, "at least 1"),
            "max_record_chars": (self.max_record_chars >= 1, "at least 1"),
            "separator": (self.separator is None or len(self.separator) == 1, "one character or 'tab'"),
            "text_unit": (self.text_unit in ("line", "paragraph", "file"), "line, paragraph or file"),
        }
        if wrong := [f"--{key} is {getattr(self, key)!r}. Use {fix}." for key, (ok, fix) in rules.items() if not ok]:
            raise DataError("\n".join(wrong))
