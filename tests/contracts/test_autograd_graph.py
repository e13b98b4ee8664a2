"""The private names with which a pipeline reads autograd's graph, and the engine joins a script's backward pass."""

import torch

from tests.ranks import on_ranks


def test_nodes_are_numbered_as_they_are_made():
    first = torch.autograd._get_sequence_nr()
    product = torch.ones(1, requires_grad=True) * 2
    assert product.grad_fn._sequence_nr() == first == torch.autograd._get_sequence_nr() - 1


def test_a_module_names_the_buffers_that_it_does_not_save():
    module = torch.nn.Module()
    module.register_buffer("cache", None, persistent=False)
    assert module._non_persistent_buffers_set == {"cache"} and module._buffers == {"cache": None}


def test_a_node_can_tell_backward_from_grad_and_queue_work_for_the_end():
    def run():
        seen = []

        def hook(_):
            torch.autograd.Variable._execution_engine.queue_callback(lambda: seen.append("end"))
            seen.append(torch.autograd._is_checkpoint_valid())

        leaf = torch.ones((), requires_grad=True)
        (output := leaf * 2).register_hook(hook)
        torch.autograd.grad(output, leaf, retain_graph=True)
        output.backward()
        return seen

    assert on_ranks(1, run) == [[False, "end", True, "end"]]
