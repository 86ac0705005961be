from dataclasses import replace

import numpy as np
import pytest

from radioscape._core.plot_style import save_figure
from radioscape.spectrum.plotting import bursts as drawing
from radioscape.spectrum.plotting.bursts import draw_bursts
from radioscape.spectrum.recording import Block, Recording, from_samples
from radioscape.spectrum.results import BURST_DTYPE, Classification

RATE_HZ = 20e6


def generate_noise(sample_count):
    return (1e-3 * np.random.default_rng(0).standard_normal(2 * sample_count, np.float32)).view(np.complex64)


def make_classification(duration_s, *boxes, technologies=("wifi", "zigbee")):
    """Return a classification with a burst for each (technology, start_s, center_hz), 3 MHz above `center_hz`."""
    rows = [
        (technology, start_s, 1e-4, center_hz + 2e6, center_hz + 4e6, center_hz, np.nan, -20, 9, 1)
        for technology, start_s, center_hz in boxes
    ]
    return Classification("a", RATE_HZ, duration_s, (), {}, technologies, np.array(rows, BURST_DTYPE), ("model",))


def get_box_extents(canvas):
    return [path.get_extents() for path in canvas.axes.collections[0].get_paths()]


@pytest.mark.parametrize("interval", [(None, None), (0, 1), (0.0699, 0.0003)])
def test_burst_box_contains_signal_peak(interval):
    samples = generate_noise(2_000_000)
    samples[1_400_000:1_402_000] += np.exp(2j * np.pi * 3e6 / RATE_HZ * np.arange(2000))
    canvas = draw_bursts(from_samples(samples, RATE_HZ, 2440e6), make_classification(0.1, (1, 0.07, 2440e6)), *interval)
    power_db = canvas.axes.images[0].get_array()
    (left, right, low, high) = canvas.axes.images[0].get_extent()
    row, column = (np.array(np.unravel_index(power_db.argmax(), power_db.shape)) + 0.5) / power_db.shape
    [box] = get_box_extents(canvas)
    assert box.contains(left + column * (right - left), low + row * (high - low))
    assert [text.get_text() for text in canvas.axes.texts] == ["zigbee"]


def test_default_interval_prefers_technology_count_over_burst_count():
    boxes = [(0, index * 1e-3, 2440e6) for index in range(10)] + [(0, 0.06, 2440e6), (1, 0.07, 2440e6)]
    canvas = draw_bursts(from_samples(generate_noise(2_000_000), RATE_HZ, 2440e6), make_classification(0.1, *boxes))
    assert [box.x0 for box in get_box_extents(canvas)] == [0.06, 0.07]
    assert canvas.axes.child_axes[0].get_xlim() == (0, 0.1)


def test_retuned_interval_uses_frequency_offset_axis():
    iq_samples = generate_noise(100_000).view(np.float32).reshape(-1, 2)
    blocks = [Block(iq_samples, 0, 2412e6), Block(iq_samples, 100_000, 5180e6, 1)]
    recording = Recording("a", RATE_HZ, 200_000, lambda: iter(blocks))
    canvas = draw_bursts(recording, make_classification(0.01, (0, 0.001, 2412e6), (0, 0.006, 5180e6)))
    assert [(box.y0, box.y1) for box in get_box_extents(canvas)] == [(2e6, 4e6)] * 2
    assert {"2412 MHz", "5180 MHz"} < {text.get_text() for text in canvas.axes.texts}


def test_long_interval_limits_processed_samples_and_box_count(monkeypatch):
    iq_samples = generate_noise(1 << 20).view(np.float32).reshape(-1, 2)
    chunk_sizes = []
    power_image = drawing.power_image
    blocks = (Block(iq_samples, index << 20, 2440e6) for index in range(10_000))
    recording = Recording("a", RATE_HZ, 10_000 << 20, lambda: blocks)

    def record_power_image(chunk, geometry):
        chunk_sizes.append(len(chunk))
        return power_image(chunk[:1000], geometry)

    monkeypatch.setattr(drawing, "power_image", record_power_image)
    canvas = draw_bursts(
        recording, make_classification(524.288, *((0, index / 10, 2440e6) for index in range(5000))), 0, 1000
    )
    assert sum(chunk_sizes) < 0.02 * recording.sample_count
    assert canvas.axes.get_title("right") == "5,000 bursts, the strongest 2,000 boxed; spectrogram sampled"


@pytest.mark.parametrize("sample_count", [50, 2000, 1_000_000])
@pytest.mark.parametrize("boxes", [[], [(0, 0, 0)]])
def test_draw_bursts_accepts_any_sample_count_and_class_name(tmp_path, sample_count, boxes):
    result = make_classification(sample_count / RATE_HZ, *boxes, technologies=(r"$\broken$",))
    result.bursts["tuned_hz"] = np.nan
    recording = replace(from_samples(generate_noise(sample_count), RATE_HZ), name=r"$\broken$")
    save_figure(draw_bursts(recording, result).figure, tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes()[1:4] == b"PNG"
