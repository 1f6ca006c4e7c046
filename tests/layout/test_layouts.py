"""The layout algebra, by enumeration."""

import random
from collections import Counter
from itertools import product
from math import prod

import pytest

from tegula.layout import Digit, FragmentLayout, SharedLayout
from tegula.layout.fragment import copies


def random_layout(seed):
    pick = random.Random(seed)
    digits, shape = [copies(pick.choice([1, 1, 2, 3]))], []
    for axis in range(pick.randint(1, 3)):
        reach = 1
        for extent in pick.choices([1, 2, 2, 3, 4], k=pick.randint(1, 3)):
            digits.append(Digit(extent, axis, reach))
            reach *= extent
        shape.append(reach)
    pick.shuffle(digits)
    threads = [digit for digit in digits if digit.axis is None or pick.random() < 0.5]
    return FragmentLayout(tuple(shape), tuple(threads), tuple(digit for digit in digits if digit not in threads))


def holdings(layout):
    return [
        (thread, register, layout.element(thread, register))
        for thread, register in product(range(layout.thread_count), range(layout.register_count))
    ]


@pytest.mark.parametrize("seed", range(25))
def test_every_element_has_its_copies_and_one_first_owner(seed):
    layout = random_layout(seed)
    held = holdings(layout)
    elements = list(product(*map(range, layout.shape)))
    assert layout.is_valid
    assert Counter(element for _, _, element in held) == dict.fromkeys(elements, layout.copy_count)
    assert sorted(element for thread, _, element in held if layout.copy_number(thread) == 0) == elements
    assert all(layout.register_of(element) == register for _, register, element in held)


@pytest.mark.parametrize("seed", range(25))
def test_a_reduced_layout_gives_each_thread_the_rows_that_it_had_parts_of(seed):
    layout = random_layout(seed)
    axis = seed % len(layout.shape)
    rows = {(thread, element[:axis] + element[axis + 1 :]) for thread, _, element in holdings(layout)}
    assert {(thread, element) for thread, _, element in holdings(layout.reduced(axis))} == rows


def test_equal_maps_compare_equal():
    whole = FragmentLayout((24,), (Digit(12, 0, 2),), (Digit(2, 0, 1),))
    assert whole == FragmentLayout((24,), (Digit(3, 0, 2), copies(1), Digit(4, 0, 6)), (Digit(2, 0, 1),))
    assert whole != FragmentLayout((24,), (Digit(4, 0, 6), Digit(3, 0, 2)), (Digit(2, 0, 1),))


def test_gaps_and_overlaps_are_invalid():
    assert not FragmentLayout((8,), (Digit(2, 0, 4),), (Digit(2, 0, 1),)).is_valid
    assert not FragmentLayout((8,), (Digit(4, 0, 2),), (Digit(4, 0, 1),)).is_valid
    assert FragmentLayout((7,), (Digit(4, 0, 2),), (Digit(2, 0, 1),)).is_valid


@pytest.mark.parametrize(("swizzle", "bits"), list(product([32, 64, 128], [8, 16, 32])))
def test_a_swizzle_is_a_permutation_that_spreads_eight_rows_over_all_banks(swizzle, bits):
    tiling = SharedLayout(swizzle, bits)
    shape, chunk = (2, 16, 3 * tiling.panel_width), 128 // bits
    assert sorted(tiling.offset(shape, index) for index in product(*map(range, shape))) == list(range(prod(shape)))
    for column in range(0, shape[-1], chunk):
        starts = [tiling.offset(shape, (1, row, column)) for row in range(8, 16)]
        assert sorted(start // chunk % 8 for start in starts) == list(range(8))
        assert tiling.offset(shape, (1, 8, column + chunk - 1)) == starts[0] + chunk - 1
