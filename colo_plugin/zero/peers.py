"""Fits the collectives of context and expert parallelism into the order of ZeRO's."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from colo_plugin.comm.group import Group
from colo_plugin.config import refuse
from colo_plugin.zero.lockstep import Collective

_SUBJECTS = 2**32
_CODES = 4 * _SUBJECTS  # a code is a need and a subject
_PROBLEMS = {
    "cp": (
        "The ranks of a context-parallel group went different ways{about}. A value that is computed from the tokens "
        "needs all of them, so run a hook or a print that reads one on every rank, outside any `if is_main_process:`."
    ),
    "ep": (
        "The ranks of an expert-parallel group went different ways{about}. They serve each other's tokens, so all "
        "must run the same layers in the same passes. Turn off LayerDrop, and give each rank as many batches."
    ),
}


class Need(IntEnum):
    """What a rank waits for. The highest among the peers goes first."""

    NOTHING = 0  # it has finished its pass
    EP = 1
    CP = 2
    ZERO = 3


class Agreement(NamedTuple):
    need: Need
    collectives: Sequence[Collective]


class Peers:
    """The ranks that exchange tokens with each other, and so cannot join ZeRO's collectives meanwhile.

    Before each exchange and each ZeRO collective, they all-reduce on the host a mask of the collectives that they need,
    and every rank starts the union. So they issue the same collectives between two exchanges, even if only one of them
    has an image to encode or a gradient to evict.
    """

    def __init__(self, group: Group, cp_size: int, ep_size: int) -> None:
        self.group = group
        self.sizes = {Need.CP: cp_size, Need.EP: ep_size}

    def agree(self, need: Need, about: str, wanted: Sequence[Collective], possible: Sequence[Collective]) -> Agreement:
        if self.group.size == 1:
            return Agreement(need, wanted)
        code = need * _SUBJECTS + zlib.crc32(about.encode())
        teams = [(kind, index) for kind, size in self.sizes.items() for index in range(self.group.size // size)]
        values = []
        for kind, index in teams:  # each cp and ep group's highest code, and its lowest
            is_mine = index == self.group.index // self.sizes[kind]
            values += [code, _CODES - code] if is_mine else [0, 0]
        mine = set(wanted)
        values += [each in mine for each in possible]
        agreed = iter(self.group.all_reduce_max(values, "the next exchange of tokens or weights"))
        extremes = [(kind, next(agreed), _CODES - next(agreed)) for kind, _ in teams]
        first = Need(max(highest for _, highest, _ in extremes) // _SUBJECTS)
        # Every peer checks every group, so that all stop together.
        if any(kind == first == highest // _SUBJECTS and highest != lowest for kind, highest, lowest in extremes):
            refuse([_PROBLEMS[first.name.lower()].format(about=f", this one to {about}" if about else "")])
        return Agreement(first, [each for each in possible if next(agreed)])
