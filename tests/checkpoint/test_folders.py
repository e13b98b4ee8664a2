"""Kills a save before each of its file operations in turn. The folder is then the old one or the new one, whole."""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from colo_plugin.checkpoint import folders
from colo_plugin.comm.group import Group

WORLD = Group("world", [0])
OLD, NEW = {"state-a": "old", "state-b": "old", "state-c": "old"}, {"state-a": "new", "state-b": "new"}


def fill(folder, content):
    folder.mkdir(exist_ok=True)
    for name, text in content.items():
        (folder / name).write_text(text)


def read(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()} if folder.exists() else None


def is_killed_at(number, action):
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 9)
        return status == 9
    count, status = itertools.count(), 1
    try:
        sys.addaudithook(lambda event, _: event.startswith(("os.", "open")) and next(count) == number and os._exit(9))
        action()
        status = 0
    finally:
        os._exit(status)


def replace(folder):
    with folders.staged(folder, WORLD) as draft:
        fill(draft, NEW)


def replace_within(folder):
    with folders.staged(folder, WORLD, "state-.") as draft:
        fill(draft, NEW)


@pytest.mark.parametrize(
    ("act", "reopen", "before", "after"),
    [
        (replace, lambda folder: None, None, NEW),
        (replace, lambda folder: folders.recover(folder.parent), OLD, NEW),
        (replace_within, lambda folder: folders.finish_moving(folder, "state-."), OLD | {"log": ""}, NEW | {"log": ""}),
        (folders.discard, lambda folder: None, OLD, None),
    ],
    ids=["new", "replaced", "among other files", "deleted"],
)
def test_a_kill_at_any_file_operation_leaves_the_old_or_the_new(tmp_path, act, reopen, before, after):
    seen = []
    for number in itertools.count():
        folder = tmp_path / str(number) / "checkpoint-1"
        folder.parent.mkdir()
        if before:
            fill(folder, before)
        was_killed = is_killed_at(number, lambda folder=folder: act(folder))
        reopen(folder)
        seen.append(read(folder))
        if not was_killed:
            assert not list(folder.parent.rglob(".colo*"))
            break
        if after:  # what the kill left does not hinder the next save
            act(folder)
            assert read(folder) == after
    assert [state for state, _ in itertools.groupby(seen)] == [before, after]


def test_a_save_leaves_the_draft_of_a_neighbouring_job_alone(tmp_path):
    with folders.staged(tmp_path / "theirs", WORLD) as draft:
        fill(draft, OLD)
        replace(tmp_path / "ours")
    assert (read(tmp_path / "theirs"), read(tmp_path / "ours")) == (OLD, NEW)


def test_a_job_that_starts_or_saves_under_the_same_name_leaves_a_running_save_alone(tmp_path):
    folder = tmp_path / "checkpoint-1"
    with folders.staged(folder, WORLD) as draft:
        fill(draft, OLD)
        assert not is_killed_at(-1, lambda: (folders.recover(tmp_path), replace(folder)))
        assert read(folder) == NEW
    assert read(folder) == OLD
    with folders.staged(folder, WORLD, "state-.") as draft:
        fill(draft, OLD)
        assert not is_killed_at(-1, lambda: replace_within(folder))
    assert read(folder) == OLD and not list(tmp_path.rglob(".colo*"))


def test_jobs_that_save_and_delete_in_one_folder_at_once_all_succeed(tmp_path):
    def job():
        for _ in range(20):
            folders.recover(tmp_path)
            replace(tmp_path / "checkpoint-1")
            folders.discard(tmp_path / "checkpoint-1")
            replace(tmp_path / "checkpoint-2")

    with ThreadPoolExecutor() as pool:
        for future in [pool.submit(job) for _ in range(3)]:
            future.result()
    assert read(tmp_path / "checkpoint-2") == NEW


def test_what_an_earlier_release_left_is_put_back_or_cleared(tmp_path):
    (tmp_path / folders.STAGING).mkdir()
    fill(tmp_path / folders.STAGING / "replaced-checkpoint-1", OLD)
    fill(tmp_path / folders.STAGING / "checkpoint-1", NEW)
    folders.recover(tmp_path)
    assert [(path.name, read(path)) for path in tmp_path.iterdir()] == [("checkpoint-1", OLD)]
