"""Which decoupled models are taken for engines, and get a limit that does not adapt."""

import pytest

from gateway.admission.limit import DEFAULT_LIMIT, ConcurrencyLimit
from gateway.tensors.model import Model, Timing


@pytest.mark.parametrize(
    ("timing", "ours", "responding", "is_engine"),
    [
        pytest.param(Timing(0.0, 0.0003), 0, 1, True, id="hands its streams over"),
        pytest.param(None, 0, 0, True, id="has not responded yet"),
        pytest.param(Timing(0.001, 5.0), 4, 0, True, id="counts whole streams, but has no queue"),
        pytest.param(None, 0, 1, False, id="responds to one at a time"),
        pytest.param(Timing(0.6, 0.2), 4, 1, False, id="has a queue"),
    ],
)
def test_a_decoupled_model_that(timing, ours, responding, is_engine):
    limit = ConcurrencyLimit(Model("m", "1", {}, {}, decoupled=True))
    limit.was_reached = True
    limit.adapt_to_streams(timing, ours, limit.value, responding)
    assert (limit.value == DEFAULT_LIMIT) == is_engine


def test_a_model_that_was_only_slow_to_respond_is_limited_once_its_queue_shows():
    limit = ConcurrencyLimit(Model("m", "1", {}, {}, decoupled=True))
    limit.was_reached = True
    limit.adapt_to_streams(None, 0, limit.value, 0)
    limit.adapt_to_streams(timing := Timing(3.0, 1.0), 4, 100, 1)
    limit.adapt(timing, 4, 1, now=100)
    assert limit.value <= 4
