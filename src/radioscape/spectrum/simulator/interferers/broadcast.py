"""Broadcast and satellite navigation signals.

The digital broadcasts are DVB-T, DAB and ATSC. Analog video is either an FM link, as from drones and cameras, or a
vestigial-sideband broadcast. Satellite navigation signals are spreading codes with the sinc spectrum of square chips.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from radioscape.spectrum.simulator.interferers.baseband import (
    apply_low_pass,
    frequency_modulate,
    generate_complex_sinusoid,
    generate_single_carrier,
    modulate_ofdm,
)
from radioscape.spectrum.simulator.interferers.observation import (
    build_regions,
    build_waveform,
    count_samples,
    find_runs,
)
from radioscape.spectrum.simulator.interferers.random_signals import (
    MIN_UNAMBIGUOUS_OBSERVATION_S,
    is_ambiguous_symbol_rate,
)
from radioscape.spectrum.simulator.modulation import (
    build_qam_constellation,
    compute_lfsr_period,
    generate_bits,
    map_antipodal,
)
from radioscape.spectrum.simulator.waveform import (
    Region,
    Waveform,
    generate_qpsk,
    generate_smooth_noise,
    sample_choice,
    sample_gain,
    sample_log_uniform,
)

# By channel width in MHz. The exact sample rates are multiples of 1/7 MHz, so these deviate by up to 0.05%.
_DVBT_RATES_HZ = {6: 6.86e6, 7: 8e6, 8: 9.14e6}
# The continual pilots of EN 300 744, which repeat every 1704 carriers.
_CONTINUAL_PILOTS = np.array([
    0, 48, 54, 87, 141, 156, 192, 201, 255, 279, 282, 333, 432, 450, 483, 525, 531, 618, 636, 714, 759, 765, 780, 804,
    873, 888, 918, 939, 942, 969, 984, 1050, 1101, 1107, 1110, 1137, 1140, 1146, 1206, 1269, 1323, 1377, 1491, 1683,
])  # fmt: skip
_DAB_FRAME_SYMBOLS = 77  # the first is the null symbol
_SYNC_AMPLITUDE = -0.4  # of composite video, where black is 0 and white is 1
_BLANKED_LINES = 20
# Name, chip rate in hertz, square-subcarrier half-cycles per chip, samples per half-cycle, and code length in chips.
_GNSS_SIGNALS = (
    ("GPS C/A", 1.023e6, 1, 10, 1023),
    ("GLONASS", 0.511e6, 1, 10, 511),
    ("BeiDou B1I", 2.046e6, 1, 5, 2046),
    ("Galileo BOC(1,1)", 1.023e6, 2, 5, 4092),
    ("BPSK(5)", 5.115e6, 1, 4, 5115),
    ("GPS L5", 10.23e6, 1, 3, 10230),
    ("BOC(10,5)", 5.115e6, 4, 2, 1 << 16),
)


@dataclass(frozen=True)
class _VideoStandard:
    name: str
    line_s: float
    lines_per_field: int
    color_subcarrier_hz: float
    audio_offset_hz: float  # of a broadcast's audio carrier, above its video carrier


_VIDEO_STANDARDS = (
    _VideoStandard("NTSC", 858 / 13.5e6, 262, 3.579545e6, 4.5e6),
    _VideoStandard("PAL", 64e-6, 312, 4.433619e6, 5.5e6),
)


def generate_digital_broadcast(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return one DVB-T, DAB or ATSC multiplex."""
    return sample_choice(rng, (generate_dvbt, generate_dab, generate_atsc), (3, 1, 1))(rng, duration_s)


def generate_dvbt(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return DVB-T in 2k or 8k mode, with boosted scattered and continual pilots."""
    channel_mhz = sample_choice(rng, (6, 7, 8, 8))
    fft_size = sample_choice(rng, (2048, 8192))
    guard_divisor = sample_choice(rng, (4, 8, 16, 32))
    rate_hz = _DVBT_RATES_HZ[channel_mhz]
    subcarrier_count = fft_size // 2048 * 1704 + 1
    prefix_samples = fft_size // guard_divisor
    sample_count = count_samples(duration_s, rate_hz)
    start_sample = int(rng.integers(fft_size + prefix_samples))
    symbol_count = (start_sample + sample_count) // (fft_size + prefix_samples) + 1
    grid = generate_qpsk(rng, symbol_count, subcarrier_count)
    pilots = -4 / 3 * map_antipodal(np.resize(compute_lfsr_period((1,) * 11, (9, 11)), subcarrier_count))
    for symbol_index, row in enumerate(grid, start=int(rng.integers(4))):
        row[3 * (symbol_index % 4) :: 12] = pilots[3 * (symbol_index % 4) :: 12]
    continual_pilot_indices = np.append(
        np.add.outer(np.arange(0, subcarrier_count - 1, 1704), _CONTINUAL_PILOTS), subcarrier_count - 1
    )
    grid[:, continual_pilot_indices] = pilots[continual_pilot_indices]
    samples = modulate_ofdm(grid, fft_size, np.full(symbol_count, prefix_samples))[
        start_sample : start_sample + sample_count
    ]
    width_hz = rate_hz * subcarrier_count / fft_size
    detail = f"DVB-T {channel_mhz} MHz {fft_size // 1024}k, guard 1/{guard_divisor}"
    return build_waveform(samples, rate_hz, detail, width_hz, build_regions([(0, duration_s)], width_hz))


def generate_dab(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return DAB mode I, which has one null symbol in each 96 ms frame."""
    rate_hz = 2.05e6
    fft_size = 2048
    prefix_samples = 504
    width_hz = 1.537e6
    symbol_samples = fft_size + prefix_samples
    sample_count = count_samples(duration_s, rate_hz)
    start_sample = int(rng.integers(symbol_samples))
    symbol_count = (start_sample + sample_count) // symbol_samples + 1
    # The null symbol is oversampled, because it is the only feature that makes DAB resemble bursts.
    null_symbol = rng.integers(symbol_count if rng.random() < 0.3 else _DAB_FRAME_SYMBOLS)
    active_mask = (np.arange(symbol_count) - null_symbol) % _DAB_FRAME_SYMBOLS > 0
    grid = generate_qpsk(rng, symbol_count, 1536) * active_mask[:, None]
    samples = modulate_ofdm(grid, fft_size, np.full(symbol_count, prefix_samples), skip_dc=True)[
        start_sample : start_sample + sample_count
    ]
    spans = [
        (
            (first_symbol * symbol_samples - start_sample) / rate_hz,
            (end_symbol * symbol_samples - start_sample) / rate_hz,
        )
        for first_symbol, end_symbol in find_runs(active_mask)
    ]
    return build_waveform(samples, rate_hz, "DAB mode I", width_hz, build_regions(spans, width_hz))


def generate_atsc(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return a signal with the spectrum of ATSC 8VSB: flat over 5.38 MHz, with a -11.3 dB pilot at the lower edge."""
    rate_hz = 10.76e6
    width_hz = 5.38e6
    sample_count = count_samples(duration_s, rate_hz)
    samples = generate_single_carrier(rng, sample_count, 2, build_qam_constellation(6), 0.115)
    samples += 0.272 * generate_complex_sinusoid(-width_hz / 2, sample_count, rate_hz)
    return build_waveform(samples, rate_hz, "ATSC 8VSB", width_hz, build_regions([(0, duration_s)], 5.6e6))


def generate_analog_video(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return composite video on an FM link or an AM broadcast."""
    return sample_choice(rng, (generate_fm_video, generate_am_television), (4, 1))(rng, duration_s)


def generate_fm_video(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return composite video with an FM deviation of several megahertz, and weak sidebands from audio subcarriers."""
    standard = sample_choice(rng, _VIDEO_STANDARDS)
    deviation_hz = sample_log_uniform(rng, 1.2e6, 9e6)
    subcarriers_hz = sample_choice(rng, ((), (6.5e6,), (6e6, 6.5e6), (5.5e6,)), (3, 2, 2, 1))
    rate_hz = 20.25e6 if subcarriers_hz or deviation_hz > 3e6 else 13.5e6
    sample_count = count_samples(duration_s, rate_hz)
    composite_video = _generate_composite_video(rng, standard, sample_count, rate_hz)
    composite_video[1:] += rng.uniform(-0.4, 1) * np.diff(composite_video)  # pre-emphasis, or a slow camera
    frequency_hz = (composite_video - 0.3) * (sample_choice(rng, (1, -1)) * deviation_hz / 1.4)
    low_hz, high_hz = np.percentile(frequency_hz[:: sample_count // 2000 + 1], [1, 99]).tolist()
    for subcarrier_hz in subcarriers_hz:
        subcarrier_deviation_hz = 2 * subcarrier_hz * sample_gain(rng, -32, -22)
        frequency_hz += subcarrier_deviation_hz * generate_complex_sinusoid(subcarrier_hz, sample_count, rate_hz).real
    # The region includes the color and audio sidebands, although they contain little of the signal's power.
    skirt_hz = max(subcarriers_hz, default=standard.color_subcarrier_hz / 2)
    region = Region(0, duration_s, low_hz - skirt_hz, high_hz + skirt_hz)
    samples = frequency_modulate(frequency_hz, rate_hz)
    return build_waveform(samples, rate_hz, f"FM video {standard.name}", high_hz - low_hz + 1e6, [region])


def generate_am_television(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return negatively amplitude-modulated video with a vestigial lower sideband, and an FM audio carrier."""
    standard = sample_choice(rng, _VIDEO_STANDARDS)
    rate_hz = 13.5e6
    sample_count = count_samples(duration_s, rate_hz)
    width_hz = standard.audio_offset_hz + 1.25e6
    video_carrier_hz = 1e6 - width_hz / 2
    envelope = 0.75 - 0.625 * _generate_composite_video(rng, standard, sample_count, rate_hz)
    samples = apply_low_pass(
        envelope * generate_complex_sinusoid(video_carrier_hz, sample_count, rate_hz), (width_hz - 0.5e6) / rate_hz
    )
    audio_carrier_hz = (
        video_carrier_hz + standard.audio_offset_hz + 15e3 * generate_smooth_noise(rng, sample_count, rate_hz / 4e3)
    )
    samples += sample_gain(rng, -13, -7) * frequency_modulate(audio_carrier_hz, rate_hz)
    return build_waveform(
        samples, rate_hz, f"AM television {standard.name}", width_hz, build_regions([(0, duration_s)], width_hz)
    )


def _generate_composite_video(
    rng: np.random.Generator, standard: _VideoStandard, sample_count: int, rate_hz: float
) -> NDArray[np.float32]:
    """Return lines of sync pulse, color burst and active video, with the vertical interval at a random position."""
    samples_per_line = round(standard.line_s * rate_hz)
    start_sample = int(rng.integers(samples_per_line))
    line_numbers = (
        rng.integers(standard.lines_per_field) + np.arange((start_sample + sample_count) // samples_per_line + 1)
    ) % standard.lines_per_field
    sync_end, burst_start, burst_end, active_video_start, active_video_end = (
        round(microseconds * 1e-6 * rate_hz) for microseconds in (4.7, 5.3, 7.8, 9.4, 62)
    )
    shape = (len(line_numbers), active_video_end - active_video_start)
    luminance = rng.uniform(0.1, 0.7) + sample_log_uniform(rng, 0.03, 0.4) * _generate_image_texture(
        rng, shape, 30, rng.uniform(2, 10)
    )
    luminance += sample_log_uniform(rng, 0.005, 0.12) * _generate_image_texture(rng, shape, 2, rng.uniform(30, 250))

    chrominance = np.zeros((len(line_numbers), samples_per_line), np.float32)
    if rng.random() < 0.85:
        chrominance[:, burst_start:burst_end] = 0.2
        chrominance[:, active_video_start:active_video_end] = sample_log_uniform(
            rng, 0.01, 0.2
        ) * _generate_image_texture(rng, shape, 40, 5)
    raster = chrominance * generate_complex_sinusoid(
        standard.color_subcarrier_hz, chrominance.size, rate_hz
    ).real.reshape(chrominance.shape)
    raster[:, active_video_start:active_video_end] += np.clip(luminance, 0, 1)
    raster[line_numbers < _BLANKED_LINES, active_video_start:] = 0
    raster[:, :sync_end] = _SYNC_AMPLITUDE
    # Field sync: three lines each of equalizing, broad and equalizing pulses, two pulses per line.
    half_line_offsets = np.arange(samples_per_line) % (samples_per_line // 2)
    raster[line_numbers < 9] = _SYNC_AMPLITUDE * (half_line_offsets < sync_end // 2)
    raster[(line_numbers >= 3) & (line_numbers < 6)] = _SYNC_AMPLITUDE * (
        half_line_offsets < samples_per_line // 2 - sync_end
    )
    signal = raster.ravel()[start_sample : start_sample + sample_count]
    signal[1:] = (signal[1:] + signal[:-1]) / 2
    return signal


def _generate_image_texture(
    rng: np.random.Generator, shape: tuple[int, int], lines_per_feature: int, features_per_line: float
) -> NDArray[np.float32]:
    """Return a random image of unit contrast that varies smoothly between lines."""
    line_count, samples_per_line = shape
    key_row_count = line_count // lines_per_feature + 2
    key_rows = generate_smooth_noise(
        rng, key_row_count * samples_per_line, samples_per_line / features_per_line
    ).reshape(key_row_count, samples_per_line)
    key_indices, line_offsets = np.divmod(np.arange(line_count), lines_per_feature)
    return np.asarray(
        key_rows[key_indices]
        + np.diff(key_rows, axis=0)[key_indices] * (line_offsets / lines_per_feature).astype(np.float32)[:, None]
    )


def generate_gnss(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return one to four satellites' signals, above the noise floor as from a dish, a repeater or a test source."""
    name, chip_rate_hz, half_cycles, oversampling, code_chips = sample_choice(
        rng, _GNSS_SIGNALS, (4, 1, 2, 2, 1, 1, 0.5)
    )
    if half_cycles == 1 and duration_s < MIN_UNAMBIGUOUS_OBSERVATION_S and is_ambiguous_symbol_rate(chip_rate_hz):
        return generate_gnss(rng, duration_s)
    chip = np.repeat(np.resize(np.array([1, -1], np.float32), half_cycles), oversampling)
    rate_hz = float(round(chip_rate_hz * len(chip)))
    samples = np.zeros(count_samples(duration_s, rate_hz), np.complex64)
    for _ in range(int(rng.integers(1, 5 if rate_hz < 15e6 else 3))):
        code = np.outer(
            map_antipodal(generate_bits(rng, code_chips)) * np.float32(sample_gain(rng, -6, 0)), chip
        ).ravel()
        repeated_code = np.resize(np.roll(code, rng.integers(len(code))), len(samples))
        samples += repeated_code * generate_complex_sinusoid(rng.uniform(-4e3, 4e3), len(samples), rate_hz)
    width_hz = chip_rate_hz * (2 if half_cycles == 1 else half_cycles + 2)
    return build_waveform(samples, rate_hz, name, width_hz, build_regions([(0, duration_s)], width_hz))
