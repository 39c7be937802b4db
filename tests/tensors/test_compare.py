"""Comparing two sets of outputs."""

import math
import tracemalloc

import numpy as np
import pytest

from gateway.tensors import compare as module
from gateway.tensors.compare import Rule, compare
from gateway.tensors.tensor import DTYPES, FLOATS, Tensor, pack_elements, raw

TOLERANCE, COSINE, TOP = Rule(), Rule("cosine", 0.99), Rule("top", 1)
RULES = [TOLERANCE, COSINE, TOP]
NAN, INF = math.nan, math.inf


def tensor(values, datatype="FP32", name="Y"):
    array = np.array(values, DTYPES[datatype])
    return Tensor(name, datatype, array.shape, [raw(array)])


def run(rule, expected, found, datatype="FP32", batched=False):
    return compare(rule, [tensor(expected, datatype)], [tensor(found, datatype)], batched)


@pytest.mark.parametrize(
    ("rule", "expected", "found", "agree"),
    [
        (TOLERANCE, [0, 1000], [0.00009, 1000.09], True),
        (TOLERANCE, [0, 1000], [0.0002, 1000], False),
        (TOLERANCE, [0, 1000], [0, 1000.2], False),
        (Rule("tolerance", 0), [0.0], [-0.0], True),
        (TOLERANCE, [NAN, INF, -INF, 1], [NAN, INF, -INF, 1.00001], True),
        (TOLERANCE, [INF], [-INF], False),
        (TOLERANCE, [INF], [1], False),
        (TOLERANCE, 1, 2, False),
        (COSINE, [1, 2, 3], [2, 4, 6.1], True),
        (Rule("cosine", 1), [1, 2, 3], [3, 6, 9], True),
        (COSINE, [1, 2], [-1, -2], False),
        (COSINE, [[0, 0], [1, 2]], [[0, 0], [2, 4]], True),
        (COSINE, [0, 0], [1e-9, 0], False),
        (COSINE, [1, 2], [0, 0], False),
        (COSINE, [NAN, 1, 2], [NAN, 2, 4], True),
        (COSINE, [INF, 1, 2], [INF, 2, -1], False),
        (TOP, [1, 5, 2], [3, 4, -9], True),
        (TOP, [1, 5, 2], [1, 5, 6], False),
        (TOP, [5, 5, 2], [4, 5, 2], True),
        (TOP, [5, 4, 2], [0, 0, 0], False),
        (TOP, [-INF, 5, 2], [-1e4, 5, 2], True),
        (TOP, [NAN, 5, 2], [NAN, 2, 5], False),
        (TOP, [[[[1]], [[2]]]], [[[[3]], [[4]]]], True),
        (TOP, [[[9, 1], [1, 2]]], [[[9, 1], [2, 1]]], False),
        (Rule("top", 2), [3, 2, 1], [2, 3, 1], True),
        (Rule("top", 2), [3, 2, 1], [3, 1, 2], False),
        (Rule("top", 2), [1, 0, 0, 0], [0, 1, 1, 0], False),
        (Rule("top", 5), [1, 2], [2, 1], False),
    ],
)
def test_floats_compare_by_the_rule(rule, expected, found, agree):
    result = run(rule, expected, found)
    assert (result.agree, bool(result.reason)) == (agree, not agree)
    assert result.distance >= 0


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("datatype", sorted(FLOATS))
def test_one_bad_row_counts(rule, datatype):
    good = np.tile([1.0, 2, 3], (1000, 1))
    assert run(rule, good, good, datatype).agree
    for row in ([3, 2, 1], [1, 2, NAN]):
        bad = good.copy()
        bad[700] = row
        assert not run(rule, good, bad, datatype).agree
        assert not run(rule, bad, good, datatype).agree


@pytest.mark.parametrize("rule", [COSINE, TOP])
def test_one_value_a_row_compares_by_the_default_tolerance(rule):
    assert "does not apply" in run(rule, [[1], [2]], [[10], [20]]).reason
    assert not run(rule, [1, 2], [10, 20], batched=True).agree
    assert run(rule, [1, 2], [10, 20]).agree
    assert run(rule, [[1], [2]], [[1.00001], [2]]).agree


@pytest.mark.parametrize("scale", [1e308, 1e-320])
def test_extreme_values_do_not_overflow(scale):
    assert run(COSINE, [scale, scale], [scale / 2, scale / 2], "FP64").agree
    assert not run(COSINE, [scale, scale], [scale, -scale], "FP64").agree
    assert run(TOLERANCE, [scale], [-scale], "FP64").agree == (scale < 1)


@pytest.mark.parametrize("rule", RULES)
def test_all_else_must_be_equal(rule):
    def text(*elements):
        return Tensor("Y", "BYTES", (len(elements),), [pack_elements(elements)])

    y, z, empty = tensor([1, 2]), tensor([3], name="Z"), tensor(np.zeros((2, 0)))
    assert compare(rule, [y, z], [z, y]).agree
    assert compare(rule, [empty], [empty]).agree
    assert compare(rule, [text(b"a")], [text(b"a")]).agree
    for expected, found, reason in [
        ([y, z], [y], '"Z" is missing'),
        ([y], [y, z], '"Z" is new'),
        ([y], [tensor([1, 2], "FP16")], '"Y" is FP16, not FP32'),
        ([y], [tensor([[1, 2]])], '"Y" has the shape [1, 2], not [2]'),
        ([empty], [tensor(np.zeros((0, 2)))], '"Y" has the shape [0, 2], not [2, 0]'),
        ([tensor([2**62], "INT64")], [tensor([2**62 + 1], "INT64")], '"Y" is not equal'),
        ([text(b"ab", b"")], [text(b"a", b"b")], '"Y" is not equal'),
    ]:
        result = compare(rule, expected, found)
        assert (result.agree, result.reason) == (False, f"output {reason}")


def test_the_worst_output_gives_the_distance_and_the_reason():
    expected = [tensor([1], name=name) for name in "ABC"]
    found = [tensor([value], name=name) for name, value in zip("ABC", [2, 777, 1], strict=True)]
    result = compare(TOLERANCE, expected, found)
    assert result.distance == 388
    assert result.reason == 'output "B" differs by more than the tolerance of 0.0001'


@pytest.mark.parametrize("rule", [Rule("tolerance", 0.1), COSINE, TOP, Rule("top", 9)])
def test_blocks_do_not_change_the_result(rule, monkeypatch):
    random = np.random.default_rng(0)
    for _ in range(30):
        expected = random.normal(size=random.integers(2, 30, 2))
        found = expected + random.normal(size=expected.shape) * random.choice([0.001, 0.1])
        whole = run(rule, expected, found)
        with monkeypatch.context() as patch:
            patch.setattr(module, "_BLOCK", 7)
            parts = run(rule, expected, found)
        assert (parts.agree, parts.reason) == (whole.agree, whole.reason)
        assert parts.distance == pytest.approx(whole.distance)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", [(4_000_000,), (2_000_000, 2)])
def test_memory_does_not_grow_with_the_tensors(rule, shape):
    expected, found = tensor(np.ones(shape), "FP16"), tensor(np.full(shape, 2), "FP16")
    tracemalloc.start()
    compare(rule, [expected], [found])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < expected.size


@pytest.mark.parametrize(
    "bad", [("tolerance", -1), ("tolerance", NAN), ("cosine", 1.1), ("top", 0), ("top", 1.5)]
)
def test_a_rule_that_means_nothing_is_refused(bad):
    with pytest.raises(ValueError, match="such as"):
        Rule(*bad)
