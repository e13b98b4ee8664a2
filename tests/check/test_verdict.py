import pytest
import torch

from colo_plugin.check.verdict import Outcome, Reference, Trained

START = {name: torch.zeros(4) for name in "abc"}


def trained(usual=1.0, grad_norm=1.0, **updates):
    weights = {name: torch.full((4,), updates.get(name, usual)) for name in START}
    return Trained(weights, grad_norms=[grad_norm], num_held=12, num_gathered=0)


@pytest.mark.parametrize(
    ("stock", "plugin", "outcome"),
    [
        (trained(), trained(a=1.001), Outcome.EXACT),
        (trained(), trained(a=1.01), Outcome.WRONG),
        (trained(), trained(grad_norm=2.0), Outcome.WRONG),
        (trained(1.01), trained(0.97), Outcome.EXACT),
        (trained(1.01), trained(a=1.1), Outcome.WRONG),
        (trained(1.01), trained(a=torch.nan), Outcome.WRONG),
        (trained(1.01, a=1.0), trained(a=1.03), Outcome.EXACT),
        (trained(1.01, a=1.3), trained(b=1.1), Outcome.WRONG),
    ],
)
def test_a_run_may_be_off_by_a_few_times_the_stock_trainers_rounding(stock, plugin, outcome):
    assert Reference(START, trained(), stock).judge([plugin]).outcome == outcome


def test_no_verdict_is_given_where_rounding_would_hide_a_fault():
    with pytest.raises(ValueError, match="itself 20% off"):
        Reference(START, trained(), trained(1.2))
