import pickle
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radioscape.tracking.links import Link
from radioscape.tracking.reading import Assembler, Packet, assembler
from radioscape.tracking.reading.assembler import find_consecutive_packets, segment_rounds
from radioscape.tracking.reading.packets import concatenate_frames

LINKS = [Link(sender, receiver) for sender in "abcde" for receiver in "abcde" if sender != receiver]
ROUND_COUNT = 30
seeds = st.integers(0, 2**32)


def generate_packets(round_s=0.4, spread=0.0, start_s=1000.0):
    """Return packets whose RSSI is their round's index. `spread` is the fraction of a round that the slots span."""
    return [
        Packet(link, start_s + round_s * (round_index + spread * "abcde".index(link.sender) / 5), float(round_index))
        for round_index in range(ROUND_COUNT)
        for link in LINKS
    ]


def shift_timestamps(packets, get_offset_s):
    return [packet._replace(time_s=packet.time_s + get_offset_s(packet)) for packet in packets]


def corrupt_stream(packets, rng, loss=0.2, duplicate_rate=0.2, max_reorder=8):
    copies = [packet for packet in packets if rng.random() >= loss for _ in range(1 + (rng.random() < duplicate_rate))]
    return [copies[index] for index in np.argsort(np.arange(len(copies)) + max_reorder * rng.random(len(copies)))]


def assemble_frames(packets, reorder_delay_s=0.5):
    instance = Assembler(reorder_delay_s)
    return concatenate_frames([*instance.add(packets), *instance.flush()])


def count_received(frames):
    return np.count_nonzero(~np.isnan(frames.rssi_dbm))


def compute_max_round_spread(frames):
    return np.nanmax(np.abs(frames.rssi_dbm - np.nanmedian(frames.rssi_dbm, 1, keepdims=True)))


@given(seeds, st.sampled_from([0.4, 1.0, 5.0, 60.0]), st.sampled_from([0, 0.01, 0.15]))
def test_assembler_recovers_rounds_under_loss_duplicates_reordering_and_skew(seed, round_s, skew_s):
    rng = np.random.default_rng(seed)
    offsets_s = dict(zip("abcde", rng.uniform(0, skew_s, 5), strict=True))
    packets = shift_timestamps(generate_packets(round_s), lambda packet: offsets_s[packet.link.receiver])
    packets = corrupt_stream(packets, rng, max_reorder=8 if round_s < 0.5 else 0)
    frames = assemble_frames(packets)
    assert (len(frames), compute_max_round_spread(frames), count_received(frames)) == (
        ROUND_COUNT,
        0,
        len(set(packets)),
    )
    assert frames.time_s == pytest.approx(1000 + round_s * np.arange(ROUND_COUNT), abs=skew_s + 1e-9, rel=0)


@given(seeds, st.sampled_from([0.05, 0.4, 3.0]), st.sampled_from([0, 0.15]))
def test_assembler_segments_back_to_back_rounds(seed, round_s, skew_s):
    rng = np.random.default_rng(seed)
    offsets_s = dict(zip("abcde", rng.uniform(0, skew_s, 5), strict=True))
    packets = corrupt_stream(
        shift_timestamps(generate_packets(round_s, 1), lambda packet: offsets_s[packet.link.receiver]),
        rng,
        max_reorder=4,
    )
    frames = assemble_frames(packets)
    assert abs(len(frames) - ROUND_COUNT) <= 2 + skew_s / round_s
    assert count_received(frames) >= len(set(packets)) - 4 * (round_s > 1)  # until a long round's duration is estimated
    assert compute_max_round_spread(frames) <= 2 + skew_s / round_s
    assert (np.diff(frames.time_s) > 0).all()


@pytest.mark.parametrize("jump_s", [-1004, -1.5, 1e9])
@pytest.mark.parametrize(
    ("seed", "role", "node"),
    [
        *product([1, 2], ["sender", "receiver"], "abcde"),
        pytest.param(
            0, "sender", "d", marks=pytest.mark.xfail(strict=True, reason="this loss pattern gives extra frames")
        ),
    ],
)
def test_assembler_compensates_temporary_jump_of_one_clock(seed, role, node, jump_s):
    packets = shift_timestamps(
        generate_packets(), lambda packet: jump_s * (getattr(packet.link, role) == node and 10 <= packet[2] < 22)
    )
    packets = corrupt_stream(packets, np.random.default_rng(seed), loss=0.1, duplicate_rate=0)
    frames = assemble_frames(packets)
    assert abs(len(frames) - ROUND_COUNT) <= 1
    assert frames.time_s == pytest.approx(1000 + 0.4 * np.nanmedian(frames.rssi_dbm, 1), abs=0.41, rel=0)
    assert count_received(frames) >= len(packets) - 12
    assert compute_max_round_spread(frames) <= 2


def test_assembler_aligns_unsynchronized_clocks():
    frames = assemble_frames(
        shift_timestamps(generate_packets(), lambda packet: 500.0 * "abcde".index(packet.link.receiver))
    )
    assert abs(len(frames) - ROUND_COUNT) <= 2
    assert np.diff(frames.time_s[3:]) == pytest.approx(0.4)
    assert not np.isnan(frames.rssi_dbm[3:-2]).any()


@given(seeds, st.sampled_from([-1004, 300]))
def test_assembler_preserves_jump_of_all_clocks(seed, jump_s):
    packets = corrupt_stream(
        shift_timestamps(generate_packets(), lambda packet: jump_s * (packet[2] >= 10)), np.random.default_rng(seed)
    )
    frames = assemble_frames(packets)
    round_indices = np.arange(ROUND_COUNT)
    assert frames.time_s == pytest.approx(1000 + 0.4 * round_indices + jump_s * (round_indices >= 10))
    assert count_received(frames) >= len(set(packets)) - 8


@pytest.mark.parametrize("row", [0, 1, 205])
def test_outlier_timestamp_does_not_affect_other_packets(row):
    packets = generate_packets()
    packets[row] = packets[row]._replace(time_s=9e8)
    frames = assemble_frames(packets)
    assert frames.time_s[-ROUND_COUNT:] == pytest.approx(1000 + 0.4 * np.arange(ROUND_COUNT))
    assert count_received(frames) >= len(packets) - 1
    assert compute_max_round_spread(frames) == 0


@pytest.mark.parametrize("counter_range", [2**8, 2**16, 2**32])
def test_counters_order_packets_timestamped_on_arrival(counter_range):
    counters = [0, 1, 1, 3, 2, 4, 5, 4, 6]
    packets = [
        Packet(LINKS[0], index / 10, float(counter), (counter - 5) % counter_range)
        for index, counter in enumerate(counters)
    ]
    assert assemble_frames(packets).rssi_dbm.ravel().tolist() == [0, 1, 3, 4, 5, 6]


@pytest.mark.parametrize("switching_senders", ["a", "abcde"])
def test_channel_change_adds_links(switching_senders):
    packets = [
        packet._replace(
            link=packet.link._replace(channel="26" if packet.link.sender in switching_senders and packet[2] > 9 else "")
        )
        for packet in generate_packets()
    ]
    batches = list(Assembler().add(packets))
    assert [len(batch.links) for batch in batches[9:11]] == [20, 20 + 4 * len(switching_senders)]
    assert {count_received(batch) for batch in batches} == {20}
    assert compute_max_round_spread(concatenate_frames(batches)) == 0


packet_lists = st.lists(
    st.builds(
        Packet,
        st.sampled_from(LINKS[:3]),
        st.integers(0, 12).map(float) | st.floats(-1e11, 1e11),
        st.sampled_from([-50.0, -60.0, np.nan]),
        st.none() | st.integers(0, 9),
    ),
    max_size=40,
)


@settings(max_examples=200)
@given(packet_lists, st.integers(0, 40))
def test_assembler_output_is_independent_of_chunking(packets, split_index):
    expected = list(Assembler().add(packets))
    chunked_assembler = Assembler()
    batches = [*chunked_assembler.add(packets[:split_index]), *chunked_assembler.add(packets[split_index:])]
    np.testing.assert_equal(vars(concatenate_frames(batches)), vars(concatenate_frames(expected)))
    frames = concatenate_frames([*batches, *chunked_assembler.flush()])
    assert np.isfinite(frames.time_s).all()
    assert count_received(frames) <= len(packets)


@pytest.mark.parametrize(
    "packet",
    [lambda index: (str(index), index, -50.0), lambda index: ("", 0, -index), lambda index: ("", -index, index)],
)
def test_memory_is_bounded(packet, monkeypatch):
    monkeypatch.setattr(assembler, "MAX_BUFFERED_PACKETS", 100)
    instance = Assembler()
    sizes = []
    for start in (1000, 3000):
        packet_fields = map(packet, range(start, start + 2000))
        list(
            instance.add(
                Packet(Link("a", "b", channel), time_s, rssi_dbm) for channel, time_s, rssi_dbm in packet_fields
            )
        )
        sizes.append(len(pickle.dumps(instance)))
    assert sizes[1] < 1.1 * sizes[0]


@given(seeds, st.sampled_from([0, 0.2, 0.6, 1]), st.sampled_from([0, 0.2, 0.8]))
def test_segment_rounds_matches_assembler(seed, spread, loss):
    packets = corrupt_stream(
        generate_packets(spread=spread), np.random.default_rng(seed), loss, duplicate_rate=0, max_reorder=0
    )
    links, times_s, rssi_dbm, _ = zip(*packets, strict=True)
    link = np.array([*map(LINKS.index, links)])
    frames = segment_rounds(LINKS, link, np.array(times_s), np.float32(rssi_dbm), *find_consecutive_packets(link))
    np.testing.assert_equal(vars(frames), vars(assemble_frames(packets)))
