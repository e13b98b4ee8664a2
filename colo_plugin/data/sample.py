"""A small model-written data set: orders restated in a fixed form, which a small model learns in a few steps."""

import random
from collections.abc import Iterator
from itertools import product

from .columns import Record

_NAMES = ("Ada", "Ben", "Chen", "Dara", "Eli", "Fay", "Gus", "Hana")
_ITEMS = ("apples", "books", "candles", "chairs", "lamps", "maps", "pens", "plates")
_CITIES = ("Berlin", "Cairo", "Delhi", "Lima", "Oslo", "Paris", "Rome", "Tokyo")


def sample_records(preferences: bool) -> Iterator[Record]:
    rng = random.Random(0)
    orders = list(product(_NAMES, _ITEMS, _CITIES))
    rng.shuffle(orders)
    for number, (name, item, city) in enumerate(orders, 1):
        count = rng.randint(2, 9)
        question = f"{name} from {city} would like {count} {item}."
        answer = f"ORDER: {item} x{count} | FOR: {name} | SHIP TO: {city}"
        rejected = f"I think that {name} wants some {item}, but I am not sure."
        answers = {"chosen": answer, "rejected": rejected} if preferences else {"answer": answer}
        yield f"the model-written sample, row {number}", {"question": question, **answers}
