"""A repeated call of a kernel skips dynamo, and any other call does not."""

from unittest import mock

import torch
from torch import nn

from colo_plugin.ops import compiled
from colo_plugin.ops.compiled import Kernel
from tests.kernels import count_graphs
from tests.ranks import on_ranks


def scale_rows(unused, x, weight, power):
    return [None, (x * weight) ** power / len(x), x.sum(1)]


def with_an_input(x, y):
    return x, y + 1


def calls_through_dynamo(function, calls):
    """Checks each result, and returns which calls reached dynamo."""
    Kernel.smallest = 0
    kernel = Kernel(function, (0,), (0,))
    reached = []
    with torch.no_grad(), count_graphs():
        for args in calls:
            with mock.patch.object(kernel, "_variant", wraps=kernel._variant) as variant:
                got = kernel(*args)
            want = function(*args)
            assert type(got) is type(want)
            torch.testing.assert_close(got, want)
            reached.append(variant.called)
    assert Kernel.compiles
    return reached


def arguments(num_rows=3, power=2, dtype=torch.float32, is_strided=False, weight=None):
    x = torch.randn(4, num_rows).T if is_strided else torch.randn(num_rows, 4)
    return torch.randn(2), x.to(dtype), torch.randn(4) if weight is None else weight, power


def test_only_a_call_with_the_same_sizes_strides_dtypes_and_constants_skips_dynamo():
    def run():
        torch.manual_seed(0)
        forms = [
            {},
            dict(num_rows=5),
            dict(num_rows=1),
            dict(power=3),
            dict(dtype=torch.float64),
            dict(is_strided=True),
        ]
        calls = [arguments(**form) for form in forms * 2]
        assert calls_through_dynamo(scale_rows, calls) == [True] * 6 + [False] * 6

    on_ranks(1, run)


def test_a_replay_takes_parameters_and_views_at_any_offset():
    def run():
        torch.manual_seed(0)
        weights = [None, nn.Parameter(torch.randn(4)), torch.randn(9)[5:]]
        assert calls_through_dynamo(scale_rows, [arguments(weight=each) for each in weights]) == [True, False, False]

    on_ranks(1, run)


def test_a_result_that_the_graph_did_not_make_is_not_replayed():
    def run():
        assert calls_through_dynamo(with_an_input, [[torch.zeros(3)] * 2, [torch.ones(3)] * 2]) == [True, True]

    on_ranks(1, run)


def test_new_lengths_do_not_pile_up_replays():
    def run():
        compiled.MOST_REPLAYS = 2
        calls = [arguments(num_rows) for num_rows in (2, 3, 4, 4, 2)]
        assert calls_through_dynamo(scale_rows, calls) == [True, True, True, False, True]

    on_ranks(1, run)
