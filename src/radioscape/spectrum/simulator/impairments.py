"""Impairments between a clean waveform and a recorded file.

`RadioLink` models the transmitter and the channel: amplifier, filter, multipath, fading and frequency offset.
`Receiver` models the receive filter, noise, oscillator and mixers. `apply_capture_impairments` models converters,
drivers and editing. Amplitudes and powers are relative to the receiver's noise, which has unit power.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from radioscape.spectrum.results import OTHER
from radioscape.spectrum.simulator.modulation import Samples, compute_phasor
from radioscape.spectrum.simulator.waveform import Waveform, generate_smooth_noise, sample_gain, sample_log_uniform

# Frequency responses are tabulated at these offsets from the center, in sample rates. Signals beyond ±0.5 alias.
NORMALIZED_FREQUENCY_GRID = np.linspace(-0.75, 0.75, 1537)
_GUARD_S = 8e-6  # zero padding for the filter tails, which prevents circular wrap-around
_RESPONSE_POINT_COUNT = 512
_MIN_IN_BAND_FRACTION = 0.45  # a signal with less of its bandwidth inside the sampled band cannot be identified


@dataclass(frozen=True)
class Receiver:
    """A receiver's frequency response, noise spectrum and mixer impairments. The defaults are an ideal receiver."""

    sample_rate_hz: float
    response: NDArray[np.float64] | None = None  # amplitude on NORMALIZED_FREQUENCY_GRID
    noise_shape: NDArray[np.float64] | None = None  # amplitude on NORMALIZED_FREQUENCY_GRID
    dc_offset: complex = 0
    iq_image_gain: complex = 0  # from I/Q imbalance
    spurs: tuple[tuple[float, float], ...] = ()  # offset in hertz, and amplitude
    phase_noise_rad: float = 0

    def interpolate_gain(self, offset_hz: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the amplitude response at `offset_hz` from the center frequency."""
        if self.response is None:
            return (abs(offset_hz + 1e-3) < self.sample_rate_hz / 2).astype(np.float64)
        return np.interp(offset_hz / self.sample_rate_hz, NORMALIZED_FREQUENCY_GRID, self.response, 0, 0)

    def interpolate_noise_amplitude(self, offset_hz: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the relative noise amplitude at `offset_hz` from the center frequency."""
        if self.noise_shape is None:
            return np.ones_like(offset_hz)
        return np.interp(offset_hz / self.sample_rate_hz, NORMALIZED_FREQUENCY_GRID, self.noise_shape)

    def generate_noise(self, rng: np.random.Generator, sample_count: int) -> Samples:
        """Return `sample_count` samples of Gaussian noise with the spectrum `noise_shape`."""
        if self.noise_shape is None:
            return generate_white_noise(rng, sample_count)
        spectrum = generate_white_noise(rng, fft.next_fast_len(sample_count))
        amplitudes = self.interpolate_noise_amplitude(
            fft.fftfreq(min(len(spectrum), 2048), 1 / self.sample_rate_hz)
        ).astype(np.float32)
        spectrum *= np.repeat(amplitudes, np.diff(np.arange(len(amplitudes) + 1) * len(spectrum) // len(amplitudes)))
        return np.asarray(fft.ifft(spectrum, norm="ortho", overwrite_x=True)[:sample_count], np.complex64)

    def apply_mixer_impairments(self, rng: np.random.Generator, samples: Samples, start_sample: int = 0) -> Samples:
        """Apply phase noise, the I/Q image, spurs and the DC offset to `samples` in place, and return them."""
        if self.phase_noise_rad:
            samples_per_us = self.sample_rate_hz / 1e6
            jitter = generate_smooth_noise(rng, len(samples), 4 * samples_per_us) + 0.2 * generate_smooth_noise(
                rng, len(samples), samples_per_us / 2
            )
            samples *= compute_phasor(np.float32(self.phase_noise_rad) * jitter)
        if self.iq_image_gain:
            samples += np.complex64(self.iq_image_gain) * samples.conj()
        for offset_hz, amplitude in self.spurs:
            samples += generate_carrier(offset_hz / self.sample_rate_hz, len(samples), start_sample, amplitude)
        samples += np.complex64(self.dc_offset)
        return samples


def generate_white_noise(rng: np.random.Generator, sample_count: int) -> Samples:
    """Return complex white Gaussian noise of unit power."""
    components = rng.standard_normal(2 * sample_count, np.float32)
    components *= np.float32(0.5**0.5)
    return components.view(np.complex64)


def generate_carrier(
    cycles_per_sample: float, sample_count: int, start_sample: int = 0, amplitude: float = 1.0
) -> Samples:
    """Return a complex sinusoid as the outer product of coarse and fine phasors, which needs few exponentials."""
    block_size = math.isqrt(sample_count) + 1
    coarse_phasors, fine_phasors = np.exp(
        2j * np.pi * cycles_per_sample * np.outer([block_size, 1], np.arange(block_size))
    )
    coarse_phasors *= amplitude * np.exp(2j * np.pi * (cycles_per_sample * start_sample % 1))
    return np.outer(coarse_phasors.astype(np.complex64), fine_phasors.astype(np.complex64)).ravel()[:sample_count]


def generate_receiver(rng: np.random.Generator, sample_rate_hz: float) -> Receiver:
    """Return a random receiver, with a quality between a laboratory instrument's and a low-cost USB radio's."""
    receiver = Receiver(sample_rate_hz)
    if rng.random() < 0.85:
        response = _generate_frequency_response(rng)
        adc_noise_power = sample_gain(rng, -45, 3 if rng.random() < 0.3 else -20) ** 2
        noise_power = response**2 + adc_noise_power
        if rng.random() < 0.25:  # flicker noise
            noise_power += sample_gain(rng, -3, 15) ** 2 / (
                1 + (NORMALIZED_FREQUENCY_GRID * sample_rate_hz / sample_log_uniform(rng, 2e4, 4e5)) ** 2
            )
        hump_count = rng.integers(1, 4) if rng.random() < 0.12 else 0  # noise humps from clocks and power supplies
        for _ in range(hump_count):
            hump_width = sample_log_uniform(rng, 0.01, 0.2)
            noise_power *= 1 + rng.uniform(0, 1.2) * np.exp(
                -(((NORMALIZED_FREQUENCY_GRID - rng.uniform(-0.5, 0.5)) / hump_width) ** 2)
            )
        median_noise_power = np.median(noise_power[abs(NORMALIZED_FREQUENCY_GRID) < 0.35])
        response /= np.median(response[abs(NORMALIZED_FREQUENCY_GRID) < 0.35])
        receiver = replace(receiver, response=response, noise_shape=np.sqrt(noise_power / median_noise_power))
    row_noise_amplitude = math.sqrt(200e3 / sample_rate_hz)  # in one 200 kHz spectrogram row
    spur_count = rng.integers(1, 6) if rng.random() < 0.25 else 0
    return replace(
        receiver,
        dc_offset=(rng.random() < 0.7) * row_noise_amplitude * sample_gain(rng, -5, 35) * _sample_unit_phasor(rng),
        iq_image_gain=(rng.random() < 0.4) * sample_gain(rng, -55, -22) * _sample_unit_phasor(rng),
        spurs=tuple(
            (rng.uniform(-0.5, 0.5) * sample_rate_hz, row_noise_amplitude * sample_gain(rng, -6, 14))
            for _ in range(spur_count)
        ),
        phase_noise_rad=(rng.random() < 0.2) * sample_log_uniform(rng, 0.005, 0.08),
    )


def _sample_unit_phasor(rng: np.random.Generator) -> complex:
    return complex(np.exp(2j * np.pi * rng.random()))


def _generate_frequency_response(rng: np.random.Generator) -> NDArray[np.float64]:
    cutoff = rng.uniform(0.44, 0.52) if rng.random() < 0.65 else rng.uniform(0.33, 0.46)
    response = (1 + abs(NORMALIZED_FREQUENCY_GRID / cutoff) ** sample_log_uniform(rng, 10, 90)) ** -0.5
    shape_db = (rng.random() < 0.35) * rng.uniform(-9, 1) * (2 * NORMALIZED_FREQUENCY_GRID) ** 2  # decimator droop
    shape_db += rng.uniform(-1, 1) * (9 if rng.random() < 0.2 else 1.5) * NORMALIZED_FREQUENCY_GRID
    shape_db += rng.uniform(0, 1.3) * np.sin(
        2 * np.pi * (sample_log_uniform(rng, 0.7, 5) * NORMALIZED_FREQUENCY_GRID + rng.random())
    )
    if rng.random() < 0.1:  # a DC blocker
        response *= 1 - 0.95 * np.exp(-((NORMALIZED_FREQUENCY_GRID / sample_log_uniform(rng, 1e-3, 8e-3)) ** 2))
    return np.asarray(response * 10 ** (shape_db / 20))


@dataclass(frozen=True)
class RadioLink:
    """A transmitter and its channel to the receiver. The defaults are an ideal link."""

    offset_hz: float
    snr_db: float  # in the waveform's `bandwidth_hz`
    echoes: tuple[tuple[float, complex], ...] = ()  # delay in seconds, and gain relative to the direct path
    cutoff_bandwidths: float = math.inf  # the transmit filter's cutoff, in signal bandwidths from the carrier
    filter_order: float = 8
    droop_db: float = 0  # DAC droop at a wideband signal's edges; narrowband signals are oversampled, so have little
    saturation_amplitude: float = math.inf  # the power amplifier's maximum output
    noise_amplitude: float = 0  # transmitter noise
    fading_db: float = 0
    coherence_time_s: float = 1e-3


@dataclass(frozen=True)
class Emission:
    """A waveform that is transmitted over `link` at `start_s`."""

    waveform: Waveform
    start_s: float
    link: RadioLink


@dataclass(frozen=True)
class BurstBox:
    """The ground truth of one burst. Frequencies are offsets from the receiver's center frequency."""

    label: str
    start_s: float
    end_s: float
    low_hz: float
    high_hz: float
    snr_db: float
    detail: str = ""


def generate_link(rng: np.random.Generator, offset_hz: float, snr_db: float) -> RadioLink:
    """Return a link near `offset_hz` with random multipath, fading and transmitter impairments."""
    delay_spread_s = sample_log_uniform(rng, 10e-9, 250e-9)
    echo_gain = sample_gain(rng, -18, 4) / 2
    echo_count = 4 * (rng.random() < 0.55)
    return RadioLink(
        offset_hz + rng.normal(0, 40e3),
        snr_db,
        echoes=tuple(
            zip(
                rng.exponential(delay_spread_s, echo_count),
                echo_gain * generate_white_noise(rng, echo_count),
                strict=True,
            )
        ),
        cutoff_bandwidths=sample_log_uniform(rng, 0.7, 4) if rng.random() < 0.55 else math.inf,
        filter_order=sample_log_uniform(rng, 4, 40),
        droop_db=rng.uniform(-1, 9) * (rng.random() < 0.35),
        saturation_amplitude=sample_gain(rng, 4, 12) if rng.random() < 0.3 else math.inf,
        noise_amplitude=sample_gain(rng, -50, -20) * (rng.random() < 0.3),
        fading_db=rng.uniform(0, 3) * (rng.random() < 0.1),
        coherence_time_s=sample_log_uniform(rng, 0.3e-3, 5e-3),
    )


def add_emission(rng: np.random.Generator, output: Samples, emission: Emission, receiver: Receiver) -> list[BurstBox]:
    """Add the samples of `emission` that fall within `output` to it, and return their ground-truth boxes."""
    waveform = emission.waveform
    link = emission.link
    rate_hz = receiver.sample_rate_hz
    boxes = _compute_burst_boxes(emission, receiver, len(output) / rate_hz)
    if not boxes:
        return []
    resampling_ratio = rate_hz / waveform.sample_rate_hz
    guard_samples = math.ceil(_GUARD_S * waveform.sample_rate_hz)
    # The longer of the two FFTs gets the fast length.
    fft_size = fft.next_fast_len(math.ceil((len(waveform.samples) + 2 * guard_samples) * max(resampling_ratio, 1)))
    transmit_fft_size, receive_fft_size = (
        (round(fft_size / resampling_ratio), fft_size)
        if resampling_ratio > 1
        else (fft_size, round(fft_size * resampling_ratio))
    )
    transmit_spectrum = np.zeros(transmit_fft_size, np.complex64)
    transmit_spectrum[guard_samples : guard_samples + len(waveform.samples)] = _apply_transmitter_impairments(
        rng, waveform, link
    )
    spectrum = fft.fftshift(fft.fft(transmit_spectrum, norm="forward", overwrite_x=True))

    frequencies_hz = np.linspace(-0.5, 0.5, _RESPONSE_POINT_COUNT) * waveform.sample_rate_hz
    response = _compute_link_response(frequencies_hz, waveform.bandwidth_hz, link) * receiver.interpolate_gain(
        frequencies_hz + link.offset_hz
    )
    response *= math.sqrt(10 ** (link.snr_db / 10) * waveform.bandwidth_hz / rate_hz)
    bins_per_point = np.diff(np.arange(_RESPONSE_POINT_COUNT + 1) * transmit_fft_size // _RESPONSE_POINT_COUNT)
    spectrum *= np.repeat(response.astype(np.complex64), bins_per_point)

    first_bin = round(link.offset_hz / rate_hz * receive_fft_size) - transmit_fft_size // 2
    aliased_spectrum = np.zeros(receive_fft_size, np.complex64)
    for zone_start in (-receive_fft_size, 0):  # bins past either band edge alias
        start_bin = max(first_bin, zone_start)
        end_bin = min(first_bin + transmit_fft_size, zone_start + receive_fft_size)
        if start_bin < end_bin:
            aliased_spectrum[start_bin - zone_start : end_bin - zone_start] += spectrum[
                start_bin - first_bin : end_bin - first_bin
            ]
    received_samples = fft.ifft(aliased_spectrum, norm="forward", overwrite_x=True)
    start = round(emission.start_s * rate_hz - guard_samples * resampling_ratio)
    first_sample = max(start, 0)
    end_sample = min(start + receive_fft_size, len(output))
    output[first_sample:end_sample] += received_samples[first_sample - start : end_sample - start]
    return boxes


def _apply_transmitter_impairments(rng: np.random.Generator, waveform: Waveform, link: RadioLink) -> Samples:
    samples = waveform.samples
    if link.saturation_amplitude < math.inf:  # the Rapp amplifier model
        normalized_power = (samples.real**2 + samples.imag**2) / np.float32(link.saturation_amplitude**2)
        samples = samples * (1 / np.sqrt(np.sqrt(1 + normalized_power * normalized_power)))
    # With several regions, the transmitter and its noise are off between them.
    if link.noise_amplitude and len(waveform.regions) == 1:
        samples = samples + np.float32(link.noise_amplitude) * generate_white_noise(rng, len(samples))
    if link.fading_db:
        fading_process = generate_smooth_noise(rng, len(samples), link.coherence_time_s * waveform.sample_rate_hz)
        samples = samples * np.exp(np.float32(link.fading_db / 8.686) * fading_process)
    return samples


def _compute_link_response(offset_hz: NDArray[np.float64], width_hz: float, link: RadioLink) -> NDArray[np.complex128]:
    """Return the frequency response of `link`, with unit mean power over `width_hz` so that `link.snr_db` holds."""
    response = np.ones(len(offset_hz), np.complex128)
    for delay_s, echo_gain in link.echoes:
        response += echo_gain * np.exp(-2j * np.pi * delay_s * offset_hz)
    normalized_offsets = abs(offset_hz) / width_hz
    response /= np.sqrt(1 + (normalized_offsets / link.cutoff_bandwidths) ** (2 * link.filter_order))
    response *= 10 ** (-link.droop_db / 20 * np.minimum(abs(offset_hz) / max(width_hz / 2, 4e6), 1.5) ** 2)
    return np.asarray(
        response / np.sqrt(np.mean(abs(response[normalized_offsets <= max(0.5, normalized_offsets.min())]) ** 2))
    )


def _compute_burst_boxes(emission: Emission, receiver: Receiver, duration_s: float) -> list[BurstBox]:
    waveform = emission.waveform
    link = emission.link
    nyquist_hz = receiver.sample_rate_hz / 2
    boxes = []
    snr_gain_by_band = {}
    for region in waveform.regions:
        start_s = max(emission.start_s + region.start_s, 0)
        end_s = min(emission.start_s + region.end_s, duration_s)
        low_hz = max(link.offset_hz + region.low_hz, -nyquist_hz)
        high_hz = min(link.offset_hz + region.high_hz, nyquist_hz)
        if start_s < end_s and low_hz < high_hz:
            if (low_hz, high_hz) not in snr_gain_by_band:
                frequencies_hz = np.linspace(low_hz, high_hz, 16)
                snr_gain_by_band[low_hz, high_hz] = np.mean(
                    (receiver.interpolate_gain(frequencies_hz) / receiver.interpolate_noise_amplitude(frequencies_hz))
                    ** 2
                )
            snr_db = link.snr_db + 10 * math.log10(snr_gain_by_band[low_hz, high_hz] + 1e-9)
            is_identifiable = high_hz - low_hz >= _MIN_IN_BAND_FRACTION * (region.high_hz - region.low_hz)
            label = waveform.label if is_identifiable else OTHER
            boxes.append(BurstBox(label, start_s, end_s, low_hz, high_hz, snr_db, waveform.detail))
    return boxes


def apply_capture_impairments(
    rng: np.random.Generator, samples: Samples, sample_rate_hz: float, signal_amplitude: float
) -> None:
    """Apply a random subset of converter, driver and editing impairments to `samples` in place.

    `signal_amplitude` is the strongest signal's amplitude, relative to noise of unit power.
    """
    components = samples.view(np.float32)
    sample_count = len(samples)
    rms_amplitude = math.hypot(signal_amplitude, 1)
    if rng.random() < 0.05:  # a DC offset comparable to the signal
        samples += np.float32(rms_amplitude * sample_gain(rng, -15, 12)) * generate_white_noise(rng, 1)
    if rng.random() < 0.04:
        samples[rng.integers(sample_count) :] *= np.float32(sample_gain(rng, -10, 10))  # automatic gain control
    if rng.random() < 0.08:  # impulse noise
        click_indices = rng.integers(sample_count, size=rng.integers(1, 8))
        samples[click_indices] += np.float32(math.sqrt(sample_rate_hz * 20e-6) * sample_gain(rng, -8, 15))
    if rng.random() < 0.05:  # dropped samples, which cause a phase jump in every signal
        for jump_index in rng.integers(sample_count, size=rng.integers(1, 10)):
            samples[jump_index:] *= np.complex64(np.exp(2j * np.pi * rng.random()))
    if rng.random() < 0.1:  # clipping
        clip_amplitude = rms_amplitude * sample_log_uniform(rng, 0.45, 2)
        np.clip(components, -clip_amplitude, clip_amplitude, out=components)
    if rng.random() < 0.15:  # quantization at such a low gain that most samples may be zero
        components *= np.float32(sample_log_uniform(rng, 0.3, 3))
        np.rint(components, out=components)
    if rng.random() < 0.04:  # zero padding by a driver or an editor
        padding_samples = round(sample_count * sample_log_uniform(rng, 0.02, 0.5))
        start = rng.choice([0, sample_count - padding_samples, int(rng.integers(sample_count - padding_samples))])
        samples[start : start + padding_samples] = 0
