"""A fleet's picture in the terminal."""

import pytest

from tests.support.fleets import machine, of_gib, sized
from tests.support.pictures import HOSTILE, drawn, line_of, words


@pytest.fixture(scope="module")
def fleet():
    """A table of 5 GiB, which no machine can hold twice."""
    return sized([of_gib("users", 5)], [machine("small", price=1.5)])


def test_a_pools_line_has_its_machines_and_their_price(fleet):
    count = fleet.pools[1].count
    expected = f"{count} workers on 'small' {1.5 * count:.2f} "
    assert expected in words(drawn(fleet))


def test_the_tables_places_add_up_to_the_model(fleet):
    near, far = (rank.weight_bytes / 2**30 for rank in fleet.plan.ranks)
    expected = f"{near:.2f} GiB in each launcher's memory, {far:.2f} GiB in the workers' memory"
    assert f"{expected}, as {fleet.pools[1].count} replicas of 1 rank" in words(drawn(fleet))


def test_the_plot_marks_the_asked_rate_to_scale(fleet):
    text = drawn(fleet)
    axis, marked = line_of(text, "└"), line_of(text, "│", "■")
    share = (marked.index("■") - axis.index("─")) / (axis.count("─") - 1)
    assert share == pytest.approx(200 / fleet.curve[-1].requests_per_s, abs=0.02)


def test_a_shape_with_no_fleet_has_its_reason(fleet):
    assert "gpu - no machine has GPUs" in words(drawn(fleet))


def test_a_machines_name_stays_text():
    text = drawn(sized([of_gib("users", 1)], [machine(HOSTILE[3])]))
    assert text.replace("\n", "").isprintable()
