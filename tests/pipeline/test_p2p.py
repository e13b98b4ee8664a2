import torch

from colo_plugin.pipeline import P2P
from tests.ranks import on_connected_ranks

ONE = torch.arange(6.0).view(2, 3).T  # not contiguous
MANY = [torch.ones(2, 2), torch.tensor(3.0), torch.empty(0, 4)]
MIXED = [torch.ones(2, 5, dtype=torch.bfloat16), torch.tensor([True, False]), torch.tensor(7)]
SHAPES = [tensor.shape for tensor in MANY]


def test_payloads_travel_both_ways_through_three_stages():
    def job():
        p2p, rank = P2P(), torch.distributed.get_rank()
        got = {"one": p2p.recv_forward(ONE.shape)}
        p2p.send_forward(ONE + rank)
        got["many"] = p2p.recv_backward(SHAPES)
        p2p.send_backward([tensor + rank for tensor in MANY])
        got["mixed"] = p2p.recv_forward()
        p2p.send_forward(MIXED, with_header=True)
        got["scalar"] = p2p.recv_backward((), dtype=torch.int64)
        p2p.send_backward(torch.tensor(rank))
        got["input"] = p2p.send_backward_recv_forward([tensor - rank for tensor in MANY], ONE.shape)
        got["grad"] = p2p.send_forward_recv_backward(ONE - rank, SHAPES)
        got["described input"] = p2p.send_backward_recv_forward(MIXED[:1], with_header=True)
        got["described grad"] = p2p.send_forward_recv_backward(MIXED[0], with_header=True)
        return got

    for rank, got in enumerate(on_connected_ranks(3, job)):
        from_before = {"one": ONE + rank - 1, "mixed": MIXED, "input": ONE - rank + 1, "described input": MIXED[0]}
        from_after = {
            "many": [tensor + rank + 1 for tensor in MANY],
            "scalar": torch.tensor(rank + 1),
            "grad": [tensor - rank - 1 for tensor in MANY],
            "described grad": MIXED[:1],
        }
        want = (from_before if rank else dict.fromkeys(from_before)) | (
            from_after if rank < 2 else dict.fromkeys(from_after)
        )
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_the_stages_are_the_ranks_of_the_given_group():
    def job():
        group = torch.distributed.new_group([0, 2])
        if torch.distributed.get_rank() != 1:
            P2P(group).send_forward(ONE)
            return P2P(group).recv_forward(ONE.shape)

    torch.testing.assert_close(on_connected_ranks(3, job), [None, None, ONE])


def test_one_process_is_both_ends():
    p2p = P2P()
    assert p2p.send_forward_recv_backward(ONE, ONE.shape) is None
    assert p2p.send_backward_recv_forward(MANY, SHAPES) is None
