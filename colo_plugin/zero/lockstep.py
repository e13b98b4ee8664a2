"""Makes all data-parallel ranks issue all-gathers and reductions in one order, even if their batches differ."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from colo_plugin.comm.group import Group

LONGEST_PAUSE = 32  # passes
MOST_PASSES_BEFORE_BACKWARD = 32  # a gather of metrics counts as one


class Action(Enum):
    REDUCE = auto()
    GATHER = auto()
    GATHER_UNCAST = auto()  # in the stored dtype, where that is not the one that is gathered


class Collective(NamedTuple):
    action: Action
    chunk: int  # its index in the store


class Remaining(IntEnum):
    """How much a rank still has to do in this microbatch."""

    NOTHING = 0
    BACKWARD = 1
    THIS_PASS = 2


class Status(NamedTuple):
    """One rank's progress. After the all-reduce, each field is the maximum over the ranks."""

    remaining: int = Remaining.THIS_PASS
    kind: int = 0  # equal for passes that should need the same collectives; 0 if this one must not be recorded
    is_last_backward: int = False
    has_graph: int = False
    has_news: int = True  # the engine's flag: if no rank sets it, the engine skips an all-reduce of its own


class Turn(NamedTuple):
    """Collectives that every rank starts together."""

    collectives: Sequence[Collective]
    status: Status


@dataclass
class _Order:
    """The turns of one kind of pass, as last recorded."""

    turns: list[Turn] = field(default_factory=list)
    num_misses: int = 0
    pause: int = 0  # passes that all-reduce a mask for each turn, before the record is replayed again


@dataclass
class _Pass:
    key: Hashable
    order: _Order
    depth: int  # the passes since the forward pass whose backward is awaited
    is_replayed: bool
    ahead: deque[Turn]
    replayed: list[Turn] = field(default_factory=list)
    was_needed: list[bool] = field(default_factory=list)  # by this rank, for each collective of `replayed`
    record: list[Turn] = field(default_factory=list)
    has_missed: bool = False


class Lockstep:
    """Every rank replays the collectives that this kind of pass issued last time, whether it needs them or not.

    A rank that needs an unrecorded one first replays the rest of the record. The ranks then all-reduce a mask of what
    they need, on the host, and issue the union. A rank that has finished its pass keeps joining the others'
    collectives. So a skipped layer, an unused expert, a different eviction, an extra forward pass or a shorter
    generation cannot hang the job.

    Only all-reduced values decide which collectives come next, so the order is the same on all the ranks.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.possible: list[Collective] = []
        self._orders: dict[Hashable, _Order] = {}
        self._pass: _Pass | None = None

    def add(self, collectives: Iterable[Collective]) -> None:
        self.possible = sorted([*self.possible, *collectives], key=lambda each: (each.action.value, each.chunk))

    def turns(self, wanted: Sequence[Collective], status: Status) -> Iterator[Turn]:
        """Yields turns until all of `wanted` is issued. With nothing wanted, until the next all-reduce of masks."""
        if self.group.size == 1:
            yield Turn(wanted, status)
            return
        missing = set(wanted)
        current = self._pass
        while current and current.ahead:
            turn = current.ahead.popleft()
            current.replayed.append(turn)
            current.was_needed += [each in missing for each in turn.collectives]
            missing.difference_update(turn.collectives)
            yield turn
            if wanted and not missing:
                return
        yield self._agree(missing, status)

    def _agree(self, missing: set[Collective], mine: Status) -> Turn:
        current = self._pass
        mask = [each in missing for each in self.possible]
        values = [-mine.kind, *mine, *mask, *(current.was_needed if current else ())]
        agreed = iter(self.group.all_reduce_max(values, "the next ZeRO gather or reduction"))
        lowest_kind = -next(agreed)
        status = Status(*(next(agreed) for _ in mine))
        turn = Turn(tuple(each for each in self.possible if next(agreed)), status)
        if current:
            _record(current, turn, was_needed=agreed)
        elif status.kind and status.kind == lowest_kind:
            self._begin((status.kind, turn.collectives), depth=0)
        if status.remaining < Remaining.THIS_PASS:
            self._end(status)
        return turn

    def _begin(self, key: Hashable, depth: int) -> None:
        order = self._orders.setdefault(key, _Order())
        is_replayed = bool(order.turns) and not order.pause
        self._pass = _Pass(key, order, depth, is_replayed, deque(order.turns if is_replayed else ()))

    def _end(self, status: Status) -> None:
        ended, self._pass = self._pass, None
        if ended is None:
            return
        order = ended.order
        order.turns = ended.record
        if ended.has_missed:  # replaying a wrong order costs more than all-reducing masks does
            order.pause = min(2**order.num_misses, LONGEST_PAUSE)
            order.num_misses += order.pause < LONGEST_PAUSE
        elif ended.is_replayed:
            order.num_misses = max(order.num_misses - 1, 0)
        else:
            order.pause = max(order.pause - 1, 0)
        # Every rank is on its way to a backward pass, so the next pass can begin with no all-reduce.
        awaits_backward = status.remaining == Remaining.BACKWARD and (status.has_graph or ended.depth)
        if awaits_backward and ended.depth < MOST_PASSES_BEFORE_BACKWARD:
            self._begin((ended.key,), ended.depth + 1)


def _record(current: _Pass, turn: Turn, was_needed: Iterator[int]) -> None:
    """Keep the replayed collectives that any rank needed, and then those just agreed on."""
    for replayed in current.replayed:
        if needed := tuple(each for each in replayed.collectives if next(was_needed)):
            current.record.append(Turn(needed, replayed.status))
    current.replayed = []
    current.was_needed = []
    if turn.collectives:
        # Reset the status, or the replayed turn could be mistaken for the end of the others' passes.
        current.record.append(Turn(turn.collectives, Status(is_last_backward=turn.status.is_last_backward)))
        current.has_missed = current.is_replayed
