"""One forward pass through all the stages, one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from colo_plugin.comm.group import CommunicationError, Group
from colo_plugin.pipeline.executor import Executor
from colo_plugin.pipeline.header import Header
from colo_plugin.pipeline.stage import StageRun, boundary_payload, open_payload

FAILED = "failed"  # sent in place of a payload, so that no stage waits for one


def relay(executor: Executor, call: Callable[[], Any], peers: Sequence[Group] | None) -> list[tuple[StageRun, Any]]:
    """This rank's runs and their results. If a stage raises, the later ones are skipped and every rank raises."""
    stages, group = executor.stages, executor.group
    runs = []
    failure = None
    for virtual_stage in range(group.index, stages.num_virtual_stages, group.size):
        payload: Any = executor.p2p.recv_forward() if virtual_stage else boundary_payload([])
        if payload != FAILED:
            run = StageRun(virtual_stage, open_payload(payload), num_passes=1, peers=peers)
            try:
                runs.append((run, stages.call(run, call)))
                stages.check_inputs()
                payload = boundary_payload(run.outgoing)
                Header.of(payload)  # what cannot travel is this stage's failure
            except CommunicationError:
                raise
            except Exception as error:
                failure = error
                payload = FAILED
        if virtual_stage < stages.num_virtual_stages - 1:
            executor.p2p.send_forward(payload, with_header=True)
    with group.failing_together("running its pipeline stage"):
        if failure:
            raise failure
    return runs
