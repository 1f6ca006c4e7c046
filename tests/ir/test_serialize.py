"""Types and expressions as JSON."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tegula import ir
from tegula.ir.serialize import dumps, loads


def sample():
    n, x = ir.Var("n", ir.INT32, ir.Range(0, 1024, 8)), ir.Var("x", ir.FLOAT32)
    floats = [ir.Const(value, ir.FLOAT32) for value in (0.1, -0.0, float("inf"), float("nan"))]
    mixed = ir.select(n < 4, ir.cast(n, ir.FLOAT32), ir.apply("exp", x))
    return {"vars": [n, x], "exprs": [n * 2 + 1, mixed, ir.TRUE, *floats], "other": [ir.BFLOAT16, None, "text", 1.5]}


def test_what_was_shared_is_shared_again():
    data = sample()
    loaded = loads(dumps(data))
    (n, x), (new_n, new_x) = data["vars"], loaded["vars"]
    assert new_n is not n
    assert (new_n.name, new_n.dtype, new_n.range) == ("n", ir.INT32, n.range)
    assert loaded["exprs"] == [ir.substitute(expr, {n: new_n, x: new_x}) for expr in data["exprs"]]
    assert loaded["other"] == data["other"]


def test_variables_of_one_name_stay_apart():
    first, second = loads(dumps([ir.Var("n"), ir.Var("n")]))
    assert first is not second


def test_known_variables_are_replaced():
    old, new = ir.Var("old"), ir.Var("new")
    assert loads(dumps(old + 1, [old]), [new]) is new + 1
    for known in ([], [ir.Var("wide", ir.INT64)]):
        with pytest.raises(ValueError):
            loads(dumps(old + 1, [old]), known)


def test_depth_is_no_limit():
    n = ir.Var("n")
    total = ir.sum_of(n * k for k in range(3000))
    assert loads(dumps(total, [n]), [n]) is total


@pytest.mark.parametrize("data", [ir.tensor("a", ir.INT8, [4])[0], object(), {"$expr": 0}, float("nan")])
def test_what_cannot_be_stored(data):
    with pytest.raises(ValueError):
        dumps(data)


def document(nodes, version=1):
    return json.dumps({"format": "tegula-ir", "version": version, "nodes": nodes, "data": None})


@pytest.mark.parametrize(
    "text",
    [
        "\x80\x04not json",
        "[" * 100_000,
        "{}",
        document([], version=2),
        document([["apply", "int32", "add", [0, 0]]]),
        document([["const", "int8", 300]]),
        document([["const", "float32", "0x1p99999"]]),
        document([["const", "int32", 1], ["apply", "int32", "system", [0]]]),
        document([["const", "int32", 1], ["apply", "int32", "exp", [0]]]),
        document([["const", "int32", 1], ["apply", "int64", "add", [0, 0]]]),
        document([["var", "int32", "n", [5, 1, 1]]]),
    ],
    ids=lambda text: text[-40:],
)
def test_malformed_documents(text):
    with pytest.raises(ValueError):
        loads(text)


WORDS = st.sampled_from([*ir.DTYPES, *ir.OPERATORS, "var", "const", "apply", "known", "$expr", "$dtype"])
JUNK = st.recursive(st.none() | st.integers(-2, 30) | st.floats() | WORDS, lambda inner: st.lists(inner, max_size=4))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 100), st.integers(0, 3), JUNK)
def test_an_altered_document_loads_soundly_or_raises_value_error(row, column, junk):
    altered = json.loads(dumps(sample()))
    node = altered["nodes"][row % len(altered["nodes"])]
    node[column % len(node)] = junk
    with contextlib.suppress(ValueError):
        loaded = loads(json.dumps(altered))
        assert all(isinstance(expr, ir.Expr) for expr in loaded["exprs"])
