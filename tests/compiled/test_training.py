"""Compiled layers against the stock Trainer. `test_sweep.py` has the other layouts."""

from accelerate import Accelerator

from colo_plugin import ColoPlugin
from colo_plugin.compiled import stand_ins
from tests.compiled.jobs import (
    EQUAL_ROWS,
    RECOMPUTE,
    SHALLOW,
    assert_all_compiled,
    assert_compiled_like_stock,
    compile_report,
)
from tests.ranks import on_ranks
from tests.training import Job, pad, token_rows


def test_one_graph_serves_all_the_layers_under_sequence_parallelism():
    job = Job("qwen2", SHALLOW, rows=EQUAL_ROWS, args=RECOMPUTE)
    assert_all_compiled(assert_compiled_like_stock(job, 2, tp_degree=2, sequence_parallel=True), most_graphs=1)


def test_a_scripts_compiled_layers_train_offloaded_and_need_no_graph_for_each_length():
    def compile_layers(model):
        for layer in model.model.layers:
            layer.compile(backend="eager")
        return model

    rows = [row for length in range(5, 17) for row in token_rows(2, seed=length, lengths=(length, length + 1))]
    job = Job(config=SHALLOW, rows=rows, args=dict(train_sampling_strategy="sequential"))
    assert_all_compiled(assert_compiled_like_stock(job, 1, args={}, ask=compile_layers, placement="cpu"), most_graphs=2)


def test_a_dropout_that_a_layer_calls_twice_draws_two_masks_and_recomputation_replays_both():
    job = Job("phi", SHALLOW | dict(resid_pdrop=0.5, use_cache=False))

    def run():
        masks, draw = [], stand_ins._draw_mask

        def noting(*args):
            masks.append(tuple((result := draw(*args))().flatten().tolist()))
            return result

        stand_ins._draw_mask = noting
        plugin = ColoPlugin(tp_degree=2, sequence_parallel=True)
        accelerator = Accelerator(cpu=True, dynamo_backend="eager", plugins=[plugin])
        model = job.model().train()
        model.gradient_checkpointing_enable()
        loss = accelerator.prepare(model)(**pad(EQUAL_ROWS[:2])).loss
        drawn = set(masks)
        masks.clear()
        accelerator.backward(loss)
        assert len(drawn) == 4 and set(masks) == drawn
        return compile_report(model)

    assert_all_compiled(on_ranks(2, run), most_graphs=1)
