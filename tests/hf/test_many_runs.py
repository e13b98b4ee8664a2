"""One process trains many times, and gets its memory, descriptors and threads back."""

import gc
import sys
import time
import weakref
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import find_executable_batch_size
from transformers import Trainer
from transformers.trainer_utils import HPSearchBackend

from colo_plugin import ColoPlugin, gather_model
from colo_plugin.engine.engine import Engine
from colo_plugin.hf.trainer import accumulation
from tests.ranks import on_ranks
from tests.training import DECODER, Job, assert_same_updates, pad, token_rows

JOB = Job(config=DECODER | dict(num_hidden_layers=2), args=dict(max_steps=2))


def num_engines():
    gc.collect()
    return sum(type(value) is Engine for value in gc.get_objects())


def resources():
    process = psutil.Process()
    return num_engines(), process.num_fds(), process.num_threads()


def on_the_same_model(model, folder, num_ranks, plugin):
    return replace(JOB, edit=lambda _: model).make_trainer(folder, num_ranks, plugin)


def test_trainers_take_turns_on_one_model(tmp_path):
    def run(num_ranks, *plugins):
        first = JOB.make_trainer(tmp_path, num_ranks, plugins[0])
        model, engines = first.model, []
        for plugin in plugins[1:]:
            first.train()
            engines.append(plugin and first.colo.engine)
            second = on_the_same_model(model, tmp_path, num_ranks, plugin)
            second.train()
            engines[-1] = plugin and engines[-1] is second.colo.engine
        first.train()
        model.model.norm = type(model.model.norm)(DECODER["hidden_size"])
        on_the_same_model(model, tmp_path, num_ranks, plugins[0]).train()
        return gather_model(model).state_dict(), engines

    ((want, _),) = on_ranks(1, run, 1, None, None, None, None)
    start = on_ranks(1, lambda: JOB.model().state_dict())[0]
    for got, has_shared in on_ranks(2, run, 2, dict(tp_degree=2), dict(tp_degree=2), dict(zero_stage=3), None):
        assert has_shared == [True, False, None]
        assert_same_updates(start, got, want)


@pytest.mark.parametrize("plugin", [dict(tp_degree=2), dict(pp_degree=2, placement="cpu")], ids=str)
def test_a_dropped_trainer_gives_everything_back(tmp_path, plugin):
    def run():
        seen = []
        for _ in range(2):
            trainer = JOB.make_trainer(tmp_path, 2, plugin)
            trainer.train()
            trainer.evaluate(JOB.rows[:2])
            model, gone = trainer.model, [weakref.ref(trainer)]
            del trainer
            assert num_engines() == 1 and gone[0]() is None
            gone += [weakref.ref(value) for value in (model, *model.parameters())]
            del model
            seen.append(resources())
            assert not any(reference() is not None for reference in gone)
        assert seen[0] == seen[1] and seen[0][0] == 0

    on_ranks(2, run)


class PrunedError(Exception):
    pass


class Trial(SimpleNamespace):
    """As much of optuna's as Trainer uses. Only the main process's has a study."""

    def report(self, value, step):
        pass

    def should_prune(self):
        return self.params["learning_rate"] > 0.5


def test_each_trial_of_a_search_starts_afresh_and_is_pruned_on_all_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hp_params", vars)

    def with_model_init(model, **options):
        return Trainer(model_init=lambda: JOB.model(), eval_dataset=JOB.rows[:2], **options)

    def run(num_ranks, plugin):
        job = replace(JOB, trainer=with_model_init, args=JOB.args | dict(eval_strategy="steps"))
        trainer, results = job.make_trainer(tmp_path, num_ranks, plugin), []
        sys.modules["optuna"] = SimpleNamespace(TrialPruned=PrunedError)
        trainer.hp_search_backend = HPSearchBackend.OPTUNA
        trainer.hp_space = lambda trial: trial.params
        trainer.compute_objective = lambda metrics: metrics["eval_loss"]
        study = {"study": SimpleNamespace(_is_multi_objective=bool)} if trainer.is_world_process_zero() else {}
        for params in (dict(learning_rate=1.0), dict(learning_rate=0.1, gradient_accumulation_steps=2)):
            with pytest.raises(PrunedError) if study and params["learning_rate"] > 0.5 else nullcontext():
                trainer.train(trial=Trial(number=0, params=params, **study))
            results.append((trainer.state.global_step, trainer.objective))
            assert num_engines() == bool(plugin)
            trainer.model = trainer.model_wrapped = None  # as the search does
        return results

    want = on_ranks(1, run, 1, None)
    torch.testing.assert_close(on_ranks(2, run, 2, dict(tp_degree=2)), want * 2, rtol=1e-3, atol=0)


def test_the_planners_accumulation_is_applied_once_to_the_scripts_number():
    args = SimpleNamespace(gradient_accumulation_steps=3)
    for factor in (2, 2, 1, 4):
        accumulation.restore(args)
        accumulation.scale(args, factor)
        assert args.gradient_accumulation_steps == 3 * factor
    args.gradient_accumulation_steps = 5
    assert (accumulation.restore(args), args.gradient_accumulation_steps) == (4, 5)


def test_a_pipelined_loop_frees_a_model_whose_last_pass_had_no_backward():
    def run():
        accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(pp_degree=2)])
        accelerator.prepare(JOB.model())(**pad(token_rows(2)))
        accelerator.free_memory()
        deadline = time.monotonic() + 10  # gloo's thread holds the output that it has just sent for a moment longer
        while num_engines() and time.monotonic() < deadline:
            time.sleep(0.01)
        return num_engines()

    assert on_ranks(2, run) == [0, 0]


def test_folds_and_retries_with_one_accelerator():
    def step(accelerator, model, optimizer, num_rows):
        accelerator.backward(loss := model(**pad(token_rows(num_rows))).loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def run():
        accelerator, sizes = Accelerator(cpu=True, plugins=[ColoPlugin(placement="cpu", device_memory=10**6)]), []

        @find_executable_batch_size(starting_batch_size=64, reduce_batch_size_fn=lambda: 2)
        def fold(num_rows):
            sizes.append(num_rows)
            accelerator.free_memory()
            model = JOB.model()
            model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
            losses = [step(accelerator, model, optimizer, num_rows)]
            accelerator.free_memory()  # the script keeps its model, and goes on
            return [*losses, step(accelerator, model, optimizer, num_rows)], model, optimizer

        losses = fold()[0]
        accelerator.free_memory()
        assert num_engines() == 0 and sizes == [64, 2] and losses[1] < losses[0]
        again, model, optimizer = fold()
        assert again == losses
        later = fold()
        with pytest.raises(ValueError, match="prepare again"):
            step(accelerator, model, optimizer, 2)
        want = [step(accelerator, *later[1:], 2) for _ in range(2)]
        model, optimizer = accelerator.prepare(model, optimizer)
        assert [step(accelerator, model, optimizer, 2) for _ in range(2)] == pytest.approx(want)
        stock = Accelerator(cpu=True)
        model, optimizer = stock.prepare(model, torch.optim.SGD(model.parameters(), lr=1e-3))
        assert step(stock, model, optimizer, 2) > step(stock, model, optimizer, 2)

    on_ranks(1, run)
