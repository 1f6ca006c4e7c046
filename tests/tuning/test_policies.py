"""Tile policies, and the devices that they must fit."""

import csv
import inspect

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tegula.cli import main
from tegula.errors import ArgumentError, ResourceError
from tegula.tuning import Policy, select_policy
from tegula.tuning.budgets import Budget, known_devices, load_budget
from tegula.tuning.policies import RULES


def shape(policy):
    return policy.threads, policy.items, policy.shared_bytes


@pytest.mark.parametrize(
    ("algorithm", "sizes", "expected"),
    [
        ("scan", {"type_size": 4}, (512, 22, 45056)),
        ("select_if", {"input_size": 4}, (384, 16, 49152)),  # fewer items, and exactly the limit
        ("reduce", {"type_size": 100}, (480, 1, 48000)),  # then fewer warps, rounded down
        ("batched_topk", {"key_size": 16}, (512, 2, 49152)),
        ("transform_tile", {"type_size": 128}, (256, 1, 32768)),
        ("radix_sort", {"key_size": 200}, (224, 1, 46848)),
    ],
)
def test_a_tile_shrinks_to_fit(algorithm, sizes, expected):
    assert shape(select_policy(algorithm, "bi-v100", **sizes)) == expected


def test_what_cannot_fit_names_the_limit():
    with pytest.raises(ResourceError, match="needs 65536 bytes .* bi-v100 has a limit of 49152"):
        select_policy("find", "bi-v100", type_size=2048)


budgets = st.sampled_from(known_devices()).map(load_budget) | st.builds(
    Budget, st.just("any"), st.integers(1, 1 << 18), st.integers(32, 2048)
)


@settings(max_examples=600, deadline=None, derandomize=True)
@given(st.sampled_from(list(RULES)), budgets, st.data())
def test_no_size_overflows_any_device(algorithm, budget, data):
    names = inspect.signature(RULES[algorithm]).parameters
    flags = ("keys_only", "may_alias")
    sizes = {name: data.draw(st.booleans() if name in flags else st.integers(1, 4096)) for name in names}
    try:
        policy = select_policy(algorithm, budget, **sizes)
    except ResourceError as error:
        assert error.required > error.limit and str(budget.shared_bytes) in str(error)
        assert error.required <= 32 * (2 * sum(sizes.values()) + 4) + 4096  # it gave up only at the smallest tile
    else:
        assert policy.shared_bytes <= budget.shared_bytes and policy.threads <= budget.threads
        if algorithm != "histogram":  # which keeps bins there, and no elements
            assert policy.shared_bytes >= policy.tile * next(iter(sizes.values()))


def test_a_device_from_a_file(tmp_path):
    (path := tmp_path / "small.toml").write_text(
        "shared_bytes = 8192\nthreads = 200\n[prefer]\nscan = { threads = 64, items = 6 }"
    )
    assert shape(select_policy("reduce", path, type_size=4)) == (192, 10, 7680)
    assert shape(select_policy("scan", str(path), type_size=8)) == (64, 3, 1536)


@pytest.mark.parametrize("name", ["CARD.TOML", "card.toml.txt", "card"])
def test_a_device_file_may_have_any_name(tmp_path, name):
    (path := tmp_path / name).write_text("\ufeffshared_bytes = 8192\r\n")
    assert load_budget(path).shared_bytes == 8192


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("threads = 64", "`shared_bytes` is missing"),
        ("shared_bytes = '48K'", "whole number"),
        ("shared_bytes = 9\nsmem = 1", "unknown key `smem`"),
        ("shared_bytes =", "cannot read"),
        ("shared_bytes = 9999\nprefer.scan = 3", "expected a table"),
        ("shared_bytes = 9999\nprefer.scam = { threads = 32, items = 1 }", "unknown algorithm 'scam'"),
    ],
)
def test_a_bad_device_file(tmp_path, text, message):
    (path := tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ArgumentError, match=message):
        select_policy("scan", path, type_size=4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: select_policy("sort", "h100", type_size=4), "unknown algorithm"),
        (lambda: select_policy("scan", "h1000", type_size=4), "a100, bi-v100, h100, present"),
        (lambda: select_policy("scan", "h100", key_size=4), "scan takes type_size"),
        (lambda: select_policy("scan", "h100", type_size=0), "at least 1"),
        (lambda: Policy(48, 4), "whole warps"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_the_command_prints_every_combination(capsys):
    assert main(["policies", "--device", "bi-v100", "--csv"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert len(rows) == 191 and max(int(row["shared_bytes"]) for row in rows) == 49152


def test_the_command_fails_if_one_does_not_fit(tmp_path, capsys):
    (path := tmp_path / "tiny.toml").write_text("shared_bytes = 4096")
    assert main(["policies", "--device", str(path), "--verbose"]) == 1
    report = capsys.readouterr().out
    assert "exceeds the limit of 2048" in report and "179 of 191 combinations fit tiny" in report
