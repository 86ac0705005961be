"""Each check of the soak test detects the failure that it targets."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from tools.soak import delivery_log
from tools.soak.delivery_log import DeliveryLog
from tools.soak.faults import FAULTS, OUT_OF_MEMORY, find_missing_faults, generate_fault_sequence
from tools.soak.memory import is_memory_stable, measure_growth


def build_delivery_log(item_count, **options):
    log = DeliveryLog("items", **options)
    for index in range(item_count):
        log.record_creation(index, index)
    log.record_acknowledgments(range(item_count))
    return log


@pytest.mark.parametrize(
    ("delivered_indices", "expected_errors"),
    [
        ([0, 1, 2], {}),
        ([0, 2], {"lost": 1}),
        ([0, 1, 1, 2], {"duplicated": 1}),
        ([0, 0, 2], {"lost": 1, "duplicated": 1}),
        ([1, 0, 2], {"out of order": 1}),
        ([0, 1, 2, 3], {"never sent": 1}),
    ],
)
def test_delivery_log_detects_loss_duplication_and_reordering(delivered_indices, expected_errors):
    log = build_delivery_log(3, is_ordered=True)
    for index in delivered_indices:
        log.record_delivery(index)
    assert dict(log.get_counts()[2]) == expected_errors


@pytest.mark.parametrize(
    ("spans", "expected_errors"),
    [([(4, 10), (0, 4)], {}), ([(0, 4), (5, 10)], {"lost": 1}), ([(0, 5), (4, 9)], {"lost": 1, "duplicated": 1})],
)
def test_delivered_spans_must_cover_item_exactly_once(spans, expected_errors):
    log = build_delivery_log(1, size=10)
    for span in spans:
        log.record_delivery(0, *span)
    assert dict(log.get_counts()[2]) == expected_errors


def test_sender_without_acknowledged_items_is_reported():
    log = DeliveryLog("items")
    assert list(log.get_counts()[2]) == ["nothing was sent"]
    log.record_creation("first", 0)
    assert list(log.get_counts()[2]) == ["never acknowledged"]


def test_delay_excludes_outages_and_grows_until_delivery(monkeypatch):
    log = build_delivery_log(2)
    monkeypatch.setattr(delivery_log, "monotonic", lambda: 30)
    assert not log.is_delivered_through(0.5)
    log.record_delivery(0)
    assert log.is_delivered_through(0.5)
    assert (log.compute_max_delay_s(0, []), log.compute_max_delay_s(0, [(5, 25), (40, 50)])) == (30, 10)
    monkeypatch.setattr(delivery_log, "monotonic", lambda: 60)
    assert log.compute_max_delay_s(31, []) == 59


def test_memory_check_distinguishes_slow_leak_from_single_step():
    noise = np.random.default_rng(0).normal(100, 0.5, 600)
    ramp = np.linspace(0, 1, 600)
    assert is_memory_stable("mapper", measure_growth(noise + 15 * (ramp > 0.5)))
    assert not is_memory_stable("mapper", measure_growth(noise + 10 * ramp))
    assert not is_memory_stable("mapper", measure_growth(noise + 50 * (ramp > 0.5)))
    assert not is_memory_stable("Redis", measure_growth(noise + 2 * ramp))


def test_fault_sequence_covers_all_faults_before_repeating_with_one_out_of_memory():
    faults = list(islice(generate_fault_sequence(1, []), 2 * len(FAULTS) + 1))
    assert find_missing_faults(faults[: len(FAULTS) + 1]) == []
    assert find_missing_faults(FAULTS) == [OUT_OF_MEMORY.name]
    assert Counter(faults)[OUT_OF_MEMORY] == 1
