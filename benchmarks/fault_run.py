"""Kills a rank at seeded moments, inside saves and steps, and restarts on another layout each time.

    python -m benchmarks.fault_run --runs 0:10
    python -m benchmarks.fault_run --runs 0:10 --async-save

Each run takes ten kills, and must end with the weights of an uninterrupted stock Trainer. The ranks are forked, and
no launcher ends the survivors: they must notice by themselves. Half of the kills fall inside a save. With
async_save a quarter each fall in the snapshot, the background write, the commit, and the step that follows a save.
"""

import argparse
import io
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from colo_plugin.checkpoint import background
from colo_plugin.checkpoint.writer import SnapshotWriter
from tests.ranks import RanksFailed, on_ranks
from tests.training import DECODER, GLOBAL_BATCH, Job, saved_weights, starting_weights, token_rows, train

LAYOUTS = [
    (1, dict(placement="cpu")),
    (2, dict(zero_stage=0)),
    (2, dict(zero_stage=1)),
    (2, dict(zero_stage=2, placement="cpu")),
    (2, dict(zero_stage=3)),
    (2, dict(tp_degree=2)),
    (2, dict(pp_degree=2)),
    (3, dict(tp_degree=3)),
    (4, dict(tp_degree=2, zero_stage=3)),
    (4, dict(tp_degree=2, pp_degree=2)),
]
PHASES = {False: ("save", "step"), True: ("save", "step", "write", "commit")}  # by async_save, whose save is a snapshot
TOLERANCE = 2e-3  # of each parameter's update
MOST_SECONDS_TO_END = 30


@dataclass
class Kill:
    rank: int
    phase: str
    moment: float  # the share of the phase's function calls that come first
    log: Path
    num_calls: int | None = None

    @contextmanager
    def window(self):
        """The first window counts its calls. The second ends in SIGKILL."""
        count, limit = 0, self.num_calls and self.moment * self.num_calls

        def die():
            sys.setprofile(None)
            self.log.write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)

        def on_call(frame, event, _):
            nonlocal count
            file = frame.f_code.co_filename
            # A waiting rank polls, so counting comm/ would put most kills in the waits of a commit.
            is_counted = (
                "shutil" in file or ("colo_plugin/checkpoint" if self.phase == "commit" else "colo_plugin") in file
            )
            if event in ("call", "c_call") and is_counted:
                count += 1
                if limit and count > limit:
                    die()

        sys.setprofile(on_call)
        try:
            yield
        finally:
            sys.setprofile(None)
        if limit:
            die()
        self.num_calls = count

    def follow_background_thread(self):
        """The write is the writer's `flush`, and the commit is all that the thread does after it."""
        start, flush, rest = background.start, SnapshotWriter.flush, ExitStack()

        def flush_in_window(writer):
            with self.window() if self.phase == "write" else nullcontext():
                known = flush(writer)
            if self.phase == "commit":
                rest.enter_context(self.window())
            return known

        SnapshotWriter.flush = flush_in_window
        background.start = lambda task, about: start(lambda: (task(), rest.close()), about)


class NotesSaves(TrainerCallback):
    """Leaves a mark for each save that the script was told of."""

    supports_async_save = True

    def on_save(self, args, state, control, **_):
        Path(args.output_dir, f"announced-{state.global_step}").touch()


class Mortal(Trainer):
    supports_async_save = True
    kill = step_window = None

    def get_batch_samples(self, *args, **kwargs):
        if self.kill and self.kill.phase == "step":
            self.step_window = self.kill.window()
            self.step_window.__enter__()
        return super().get_batch_samples(*args, **kwargs)

    def _save_checkpoint(self, *args, **kwargs):
        if self.step_window:
            self.step_window.__exit__(None, None, None)
        if hasattr(self, "colo"):
            self._colo_finish_save()  # so that the window holds this save alone
        with self.kill.window() if self.kill and self.kill.phase == "save" else nullcontext():
            super()._save_checkpoint(*args, **kwargs)


def make_job(num_kills):
    """A launch gets at most two steps further, so the last one still has work. Epochs are five steps long."""
    config = DECODER | dict(num_hidden_layers=2, tie_word_embeddings=True)
    args = dict(max_steps=2 * num_kills + 1, save_strategy="steps", save_steps=1, save_total_limit=1, warmup_steps=2)
    return Job(
        config=config,
        rows=token_rows(5 * GLOBAL_BATCH),
        trainer=Mortal,
        args=args,
        options=dict(callbacks=[NotesSaves()]),
    )


def last_step(folder):
    return int((get_last_checkpoint(folder) or "-0").rpartition("-")[2])


def launch(job, folder, layout, async_save, kill=None):
    def rank():
        sys.stdout = sys.stderr = (folder / "output.txt").open("a")
        dp = layout[0] // (layout[1].get("tp_degree", 1) * layout[1].get("pp_degree", 1))
        batches = dict(per_device_train_batch_size=GLOBAL_BATCH // 2, gradient_accumulation_steps=2 // dp)
        trainer = replace(job, args=job.args | batches).make_trainer(
            folder, layout[0], layout[1] | dict(async_save=async_save)
        )
        trainer.kill = kill if kill and kill.rank == trainer.args.local_process_index else None
        if trainer.kill:
            trainer.kill.follow_background_thread()
        trainer.train(resume_from_checkpoint=last_step(folder) > 0)
        trainer.save_model(folder / "final")

    (folder / "output.txt").write_text("")
    on_ranks(layout[0], rank)


def survive(job, folder, seeds, async_save=False):
    """One run through a kill for each seed. Returns its final weights, and the longest that survivors took to end."""
    layout, slowest = None, 0.0
    for seed in seeds:
        draw = random.Random(seed)
        layout = draw.choice([other for other in LAYOUTS if other != layout])
        victim = draw.choice([0, draw.randrange(layout[0])])  # the first rank does the most in a save
        phases = PHASES[async_save]
        kill = Kill(victim, phases[seed % len(phases)], draw.random(), folder / f"killed-{seed}")
        before = last_step(folder)
        try:
            launch(job, folder, layout, async_save, kill)
        except RanksFailed as failure:
            errors = failure.errors
        else:
            raise AssertionError(f"{kill} did not happen")
        assert errors.pop(victim) == f"exit {-signal.SIGKILL}", (kill, layout, errors)
        slowest = max(slowest, time.monotonic() - float(kill.log.read_text()))
        assert len(errors) == layout[0] - 1, (kill, layout, errors)
        output = (folder / "output.txt").read_text()
        for rank, text in errors.items():
            if text == "exit 1":  # it was blocked, so the watchdog printed the cause and ended it
                text = output.partition(f"Rank {rank} stops.")[2].partition("\n")[0]
            assert f"rank {victim} died" in text, (kill, layout, text, output)
        # The launch finished one save before the kill, unless the step overtook its write, and perhaps the next.
        least = before + (0 if async_save and kill.phase == "step" else 1)
        most = before + (1 if kill.phase in ("step", "write") or (async_save and kill.phase == "save") else 2)
        announced = [int(path.name.rpartition("-")[2]) for path in folder.glob("announced-*")]
        assert max([least, *announced]) <= last_step(folder) <= most, (kill, layout, before, announced)
    layout = random.Random(seeds[0] + 0.5).choice([other for other in LAYOUTS if other != layout])
    launch(job, folder, layout, async_save)
    return saved_weights(folder / "final"), slowest


def largest_error(start, got, want):
    return max(float((got[name] - value).norm() / (value - start[name]).norm()) for name, value in want.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", default="0:10", help="a range of runs; run N takes the seeds from 10 N to 10 N + 9")
    parser.add_argument("--async-save", action="store_true")
    options = parser.parse_args()
    runs = range(*map(int, options.runs.split(":")))
    job = make_job(10)
    with redirect_stdout(io.StringIO()):
        start, (_, want) = starting_weights(job), train(job)
    for run in runs:
        with tempfile.TemporaryDirectory() as folder:
            got, slowest = survive(job, Path(folder), range(10 * run, 10 * run + 10), options.async_save)
        error = largest_error(start, got, want)
        print(
            f"run {run}: 10 kills, error {error:.1e} of the update, all ranks ended within {slowest:.1f} s", flush=True
        )
        if not (error < TOLERANCE and slowest < MOST_SECONDS_TO_END):
            raise SystemExit(f"Run {run} failed.")


if __name__ == "__main__":
    main()
