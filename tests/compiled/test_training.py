"""Compiled layers against the stock Trainer. `test_sweep.py` has the other layouts."""

from tests.compiled.jobs import EQUAL_ROWS, RECOMPUTE, SHALLOW, assert_all_compiled, assert_compiled_like_stock
from tests.training import Job, token_rows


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
