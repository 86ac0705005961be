"""Tests of the bundled model on simulated signals."""

import numpy as np
import pytest

from radioscape.errors import InputError
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.detection.postprocessing import passes_logit_threshold
from radioscape.spectrum.recording import Block, Recording, from_samples, open_recording
from radioscape.spectrum.simulator.band import Band, simulate, write_simulation
from radioscape.spectrum.simulator.impairments import (
    Emission,
    RadioLink,
    Receiver,
    generate_link,
    generate_receiver,
    generate_white_noise,
)
from radioscape.spectrum.simulator.modulation import build_packet_waveform
from radioscape.spectrum.simulator.scenes import render_scene
from radioscape.spectrum.simulator.traffic import generate_packet, get_duration_s
from radioscape.spectrum.simulator.wifi_ofdm import generate_ofdm_packet
from radioscape.spectrum.simulator.zigbee import SAMPLE_RATE_HZ, modulate_zigbee_packet

TECHNOLOGIES = {"wifi", "bluetooth", "zigbee"}


def simulate_recording(**settings):
    band = Band(**settings)
    chunks, chunk_annotations = zip(*simulate(band), strict=True)
    recording = from_samples(np.concatenate(chunks), band.sample_rate_hz, band.center_hz)
    return recording, [annotation for annotations in chunk_annotations for annotation in annotations]


def render_zigbee_packet(start_s, offset_hz, snr_db, receiver, duration_s):
    """Return the samples of a scene with one ZigBee packet of 2.176 ms."""
    samples = modulate_zigbee_packet(np.random.default_rng(0).bytes(60))
    emission = Emission(
        build_packet_waveform(samples, SAMPLE_RATE_HZ, "zigbee", "", 2e6), start_s, RadioLink(offset_hz, snr_db)
    )
    return render_scene(np.random.default_rng(1), [emission], receiver, duration_s).samples * np.float32(1e-3)


@pytest.mark.parametrize(
    ("technology", "rate_hz"),
    [
        *(("wifi", rate_hz) for rate_hz in (20e6, 56e6, 125e6)),
        *(("bluetooth", rate_hz) for rate_hz in (2e6, 7.7e6, 61.44e6)),
        *(("zigbee", rate_hz) for rate_hz in (4e6, 25e6, 100e6)),
    ],
)
def test_single_technology_is_classified_at_any_sample_rate(technology, rate_hz):
    center_hz = 2437e6 if technology == "wifi" else 2440e6
    recording, _ = simulate_recording(signals=[technology], sample_rate_hz=rate_hz, center_hz=center_hz)
    assert set(classify(recording).labels) & TECHNOLOGIES == {technology}


@pytest.mark.parametrize("family", ["lte", "nr", "dvbt", "gsm", "video", "tone", "chirp", "umts"])
def test_interferer_is_labeled_other(family):
    recording, _ = simulate_recording(signals=[family], sample_rate_hz=30.72e6, seed=3)
    assert classify(recording).labels == ("other",)


@pytest.mark.parametrize("start_s", [1e-3, 9e-3, 10.15e-3, 19e-3])
def test_burst_across_window_boundary_is_reported_once(start_s):
    samples = render_zigbee_packet(start_s, 5e6, 20, Receiver(20e6), 30e-3)
    result = classify(from_samples(samples, 20e6, 2420e6))
    (burst,) = result.bursts
    assert result.technologies[burst["technology"]] == "zigbee"
    assert burst["channel"] == 15
    assert burst["start_s"] == pytest.approx(start_s, abs=15e-6)
    assert burst["duration_s"] == pytest.approx(2.176e-3, abs=25e-6)
    assert (burst["low_hz"], burst["high_hz"]) == pytest.approx((2424e6, 2426e6), abs=0.35e6)
    assert burst["snr_db"] == pytest.approx(20, abs=1)
    assert burst["power_dbfs"] == pytest.approx(-60 + 20 - 10, abs=0.5)


def test_burst_recall_exceeds_90_percent_in_busy_band():
    recording, annotations = simulate_recording(duration_s=0.1, seed=5)
    result = classify(recording)
    bursts = result.bursts
    hits = []
    for box in annotations:
        box_center_s = (box.start_sample + box.sample_count / 2) / 50e6
        box_center_hz = (box.low_hz + box.high_hz) / 2
        overlaps_in_time = (
            abs(bursts["start_s"] + bursts["duration_s"] / 2 - box_center_s) <= bursts["duration_s"] / 2 + 2e-5
        )
        overlaps_in_frequency = (bursts["low_hz"] < box_center_hz) & (box_center_hz < bursts["high_hz"])
        hits.append(
            (
                overlaps_in_time
                & overlaps_in_frequency
                & (bursts["technology"] == result.technologies.index(box.label))
            ).any()
        )
    assert np.mean(hits) > 0.9
    assert len(bursts) < 1.15 * len(annotations)


def test_iq_image_is_suppressed():
    samples = render_zigbee_packet(1e-3, 5e6, 45, Receiver(20e6, iq_image_gain=0.03), 5e-3)
    assert classify(from_samples(samples, 20e6, 2420e6)).bursts["channel"].tolist() == [15]


@pytest.mark.parametrize("seed", range(3))
def test_long_noise_recording_has_no_labels(seed):
    rng = np.random.default_rng(seed)
    receiver = generate_receiver(rng, 10e6)
    result = classify(from_samples(receiver.generate_noise(rng, 10_000_000) + np.complex64(receiver.dc_offset), 10e6))
    assert (result.labels, len(result.bursts)) == ((), 0)


def test_zero_samples_have_no_labels():
    assert classify(from_samples(np.zeros(300_000, np.complex64), 20e6)).labels == ()


def test_threshold_rises_with_window_count_but_accepts_strong_or_frequent_bursts():
    assert passes_logit_threshold(np.array([1.5]), 1).all()
    assert not passes_logit_threshold(np.array([1.5]), 1000).any()
    assert passes_logit_threshold(np.full(500, 1.5), 1000).all()
    assert passes_logit_threshold(np.array([6.0, 1.5]), 1e9).tolist() == [True, False]


@pytest.mark.parametrize("datatype", ["ci8", "cu8", "ci16_be", "cu16_le", "ci32_le", "cf32_be", "cf64_le"])
def test_labels_are_independent_of_sample_type(tmp_path, datatype):
    path = write_simulation(tmp_path / "band", Band(seed=1), datatype)
    assert set(classify(open_recording(path)).labels) == TECHNOLOGIES


@pytest.mark.parametrize("gain", [1e-9, 1e6])
def test_labels_are_independent_of_float_scale(gain):
    samples = render_zigbee_packet(1e-3, 5e6, 10, Receiver(20e6), 5e-3)
    assert classify(from_samples(samples * np.float32(gain), 20e6)).labels == ("zigbee",)


def test_retunes_set_channels_and_uncovered_band_is_reported():
    iq_samples = render_zigbee_packet(1e-3, 5e6, 20, Receiver(20e6), 5e-3).view(np.float32).reshape(-1, 2)
    blocks = [
        Block(iq_samples, index * len(iq_samples), center_hz, index)
        for index, center_hz in enumerate((2420e6, 900e6, 2470e6))
    ]
    result = classify(Recording("sweep", 20e6, 3 * len(iq_samples), lambda: iter(blocks)))
    assert result.bursts["channel"].tolist() == [15, 25]
    assert result.bursts["start_s"] == pytest.approx([1e-3, 11e-3], abs=2e-5)
    assert "no model covers 890 to 910 MHz" in result.notices[0]


def test_classes_at_5_ghz_are_limited_to_wifi():
    recording, _ = simulate_recording(signals=["wifi"], center_hz=5180e6)
    result = classify(recording)
    assert result.technologies == ("wifi", "other")
    assert "wifi" in result.labels


def test_classes_filter_labels_and_unknown_class_is_rejected():
    recording, _ = simulate_recording(seed=1)
    assert classify(recording, classes=["zigbee"]).labels == ("zigbee",)
    with pytest.raises(InputError, match="unknown class 'lora'"):
        classify(recording, classes=["lora"])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("sample_index", [1, 300_001, -1])
def test_non_finite_sample_is_rejected_at_any_index(value, sample_index):
    samples = Receiver(20e6).generate_noise(np.random.default_rng(0), 500_000)
    samples[sample_index] = value
    with pytest.raises(InputError, match=r"^capture: .*NaN"):
        classify(from_samples(samples, 20e6, name="capture"))


@pytest.mark.parametrize(("rate_hz", "center_hz", "channel"), [(50e6, 2440e6, 11), (40e6, 2429e6, 1)])
def test_wifi_truncated_by_band_edge_has_correct_channel(rate_hz, center_hz, channel):
    rng = np.random.default_rng(0)
    packet = next(packet for _ in range(99) if (packet := generate_ofdm_packet(rng)).bandwidth_hz < 2e7)
    emission = Emission(packet, 1e-3, RadioLink(2407e6 + 5e6 * channel - center_hz, 25))
    samples = render_scene(rng, [emission], Receiver(rate_hz), 8e-3).samples
    assert classify(from_samples(samples, rate_hz, center_hz)).bursts["channel"].tolist() == [channel]


@pytest.mark.parametrize(
    ("rate_hz", "offsets_hz"), [(50e6, (0, 13e6)), (20e6, (2e6, 10e6))], ids=["complete", "truncated"]
)
def test_wifi_is_never_assigned_adjacent_channel(rate_hz, offsets_hz):
    rng = np.random.default_rng(0)
    channels = []
    packets = [generate_packet(rng, "wifi") for _ in range(60)]
    packets = [packet for packet in packets if packet.bandwidth_hz < 2e7 and get_duration_s(packet) < 6e-4]
    for _ in range(12):
        offset_hz = rng.choice([-1, 1]) * rng.uniform(*offsets_hz)
        link = generate_link(rng, offset_hz, rng.uniform(5, 30))
        emissions = [Emission(packet, 1e-3 * index, link) for index, packet in enumerate(packets)]
        samples = render_scene(rng, emissions, generate_receiver(rng, rate_hz), 1e-3 * len(packets)).samples
        bursts = classify(from_samples(samples, rate_hz, 2437e6 - offset_hz), classes=["wifi"]).bursts
        channels += bursts["channel"].tolist()
    assigned_channels = [channel for channel in channels if not np.isnan(channel)]
    assert set(assigned_channels) == {6}
    assert len(assigned_channels) > 0.9 * len(channels) > 200


def test_40_mhz_packet_is_assigned_center_channel():
    rng = np.random.default_rng(0)
    packets = [packet for _ in range(60) if (packet := generate_ofdm_packet(rng)).bandwidth_hz > 2e7]
    emissions = [Emission(packet, 6e-3 * index + 1e-3, RadioLink(0, 20)) for index, packet in enumerate(packets)]
    samples = render_scene(rng, emissions, Receiver(50e6), 6e-3 * len(packets)).samples
    assert set(classify(from_samples(samples, 50e6, 5190e6), classes=["wifi"]).bursts["channel"]) == {38}


def test_wifi_filling_entire_recording_has_correct_channel():
    rng = np.random.default_rng(0)
    packet = next(
        candidate
        for _ in range(99)
        if (candidate := generate_ofdm_packet(rng)).bandwidth_hz < 2e7 and get_duration_s(candidate) > 3e-4
    )
    samples = render_scene(rng, [Emission(packet, 0, RadioLink(0, 25))], Receiver(20e6), get_duration_s(packet)).samples
    assert classify(from_samples(samples, 20e6, 2437e6)).bursts["channel"].tolist() == [6]


def test_out_of_band_burst_is_labeled_other():
    samples = render_zigbee_packet(1e-3, -5e6, 20, Receiver(20e6), 5e-3)
    assert classify(from_samples(samples, 20e6, 2395e6)).labels == ("other",)


def test_continuous_signal_snr_ignores_adjacent_signal():
    rng = np.random.default_rng(0)
    spectrum = np.ones(400_000, np.float32)
    spectrum[40_000:90_000] = 10
    spectrum[250_000:300_000] = 10**1.5
    samples = np.fft.ifft(spectrum * generate_white_noise(rng, len(spectrum)))
    assert sorted(classify(from_samples(samples, 40e6)).bursts["snr_db"]) == pytest.approx([20, 30], abs=1)


def test_frequent_bluetooth_is_rarely_misclassified_as_zigbee():
    """LE 2M has ZigBee's bandwidth, so without the thresholds several of these packets are labeled ZigBee."""
    recording, _ = simulate_recording(signals=["bluetooth"], duration_s=1, sample_rate_hz=10e6, snr_db=30)
    counts = np.bincount(classify(recording).bursts["technology"], minlength=3)
    assert counts[1] > 400
    assert counts[2] <= 1
