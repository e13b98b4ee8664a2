"""ZeRO reduces each layer once, and as soon as it is done, whatever the number of tiles."""

from accelerate import Accelerator

from colo_plugin import ColoPlugin
from tests.activations.jobs import short_tiles
from tests.ranks import on_ranks
from tests.training import Job, pad, token_rows

JOB = Job()


def test_a_row_with_fewer_tiles_than_the_last_holds_no_more_gradients():
    def run():
        accelerator = Accelerator(cpu=True, plugins=[ColoPlugin(zero_stage=3)])
        model = accelerator.prepare(JOB.model())
        chunks, held = accelerator.colo.engine.store._chunks, []

        def count_whole_gradients(_):
            held.append(sum(bool(chunk.gradient.written) for chunk in chunks if chunk.spec.common.is_paged))

        def watch(module, args, output):
            output.register_hook(count_whole_gradients)

        model.model.embed_tokens.register_forward_hook(watch)
        for length in (20, 10, 4, 20):
            accelerator.backward(model(**pad(token_rows(2, lengths=(length, length + 1)))).loss)
        return held

    with short_tiles():
        assert on_ranks(2, run) == [[1] * 4] * 2
