"""Turn the files people have into the rows that fine-tuning needs."""

from .arguments import DataArguments
from .collator import Collator
from .loaders import load_packed, load_preferences, load_supervised
from .report import DataError
from .splits import Splits

__all__ = ["Collator", "DataArguments", "DataError", "Splits", "load_packed", "load_preferences", "load_supervised"]
