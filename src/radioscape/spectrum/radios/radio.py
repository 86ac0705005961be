"""Configuration and streaming of an open SoapySDR radio. All calls to a driver's stream are in this module."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from radioscape.errors import InputError, UnavailableError
from radioscape.spectrum.radios.address import parse_address
from radioscape.spectrum.radios.discovery import (
    CHANNEL,
    check_in_ranges,
    check_tunable,
    clamp_to_ranges,
    find_device,
    format_ranges,
    import_soapy,
    read_capabilities,
)
from radioscape.spectrum.radios.profiles import Gain, get_driver_profile
from radioscape.spectrum.radios.timeline import Timeline
from radioscape.spectrum.recording.storage import swap_components
from radioscape.spectrum.recording.types import ZERO_AND_FULL_SCALE, IqSamples

_DTYPES = {"CS8": "int8", "CU8": "uint8", "CS16": "int16", "CF32": "float32"}
_DEFAULT_RATE_HZ = 20e6  # the width of a Wi-Fi channel
_READ_DURATION_S = 0.004
_READ_TIMEOUT_US = 100_000
_IDLE_TIMEOUT_S = 2.0  # some drivers indicate a disconnected radio only by timing out
_MAX_DRAIN_S = 0.5
_RELATIVE_TOLERANCE = 0.01  # of the sample rate: a driver may round a rate or a frequency by this much


class SampleScaler:
    """Scale a driver's samples so that their full scale is that of their dtype.

    The native format is retained if it is supported. For packed formats such as CS12, the driver converts to CF32.
    """

    def __init__(self, native_format: str, full_scale: float) -> None:
        self.format = native_format if native_format in _DTYPES else "CF32"
        self.dtype = np.dtype(_DTYPES[self.format])
        self._full_scale = full_scale
        self._factor = 1.0
        if self.format == native_format != "CU8" and full_scale > 0:
            factor = ZERO_AND_FULL_SCALE[self.dtype.name][1] / full_scale
            self._factor = factor if self.format == "CF32" else max(factor // 1, 1)

    def scale_samples(self, iq_samples: IqSamples) -> IqSamples:
        """Return a scaled copy of `iq_samples`. For example, samples of a 12-bit converter are multiplied by 16."""
        if self._factor != 1 and self.dtype.kind == "i":
            if max(-int(iq_samples.min()), int(iq_samples.max())) > self._full_scale:
                self._factor = 1  # the driver understates its range, and scaling would clip
            else:
                iq_samples = np.minimum(iq_samples, int(np.iinfo(self.dtype.name).max // self._factor))
        scaled_samples: IqSamples = iq_samples * self.dtype.type(self._factor)
        return scaled_samples


@dataclass(frozen=True)
class RadioSettings:
    """A radio's address and settings. A setting that is None takes its driver's default from `DRIVER_PROFILES`.

    Parameters
    ----------
    address
        ``soapy:`` and SoapySDR's device arguments, such as ``soapy:driver=hackrf``.
    sample_rate_hz
        The rate to request. It is accepted if the driver reads back a rate within 1% of it.
    gain_db
        The total gain, or the gain of named stages, such as ``{"LNA": 16, "VGA": 16}``.
    antenna
        The port, for all frequencies.
    stream_arguments
        SoapySDR's stream arguments, which override the driver profile's.
    swap_iq
        Exchange I and Q, to correct a mirrored spectrum.
    """

    address: str
    sample_rate_hz: float | None = None
    gain_db: Gain | None = None
    antenna: str | None = None
    stream_arguments: Mapping[str, str] = field(default_factory=dict, hash=False)
    swap_iq: bool = False


class ReadResult(NamedTuple):
    """The samples of one read, and whether samples were lost before them."""

    iq_samples: IqSamples
    hardware_ns: int | None  # the radio's timestamp of the first sample, if it has a clock
    follows_loss: bool


class Radio:
    """An open radio. It is not thread-safe.

    Methods raise InputError for an unsupported setting, and UnavailableError if the radio is disconnected.
    """

    def __init__(self, settings: RadioSettings) -> None:
        self._api = import_soapy()
        self._rx_channel = self._api.SOAPY_SDR_RX, CHANNEL
        self._swap_iq = settings.swap_iq
        self._stream: Any = None
        self._is_active = self._has_pending_loss = self._has_timestamps = False
        with ExitStack() as cleanup, _translate_driver_errors():
            arguments = find_device(parse_address(settings.address))
            self._profile = get_driver_profile(arguments)
            with _translate_argument_errors("device"):
                self._device = self._api.Device(arguments)
            cleanup.callback(self.close)
            self.capabilities = read_capabilities(self._device)
            self.sample_rate_hz = self._set_sample_rate(settings.sample_rate_hz)
            self.bandwidth_hz = self._set_bandwidth()
            self._set_antenna(settings.antenna)
            self._set_gain(settings.gain_db)
            if self._device.hasDCOffsetMode(*self._rx_channel):
                self._device.setDCOffsetMode(*self._rx_channel, True)
            self._scaler = SampleScaler(self.capabilities.native_format, self.capabilities.full_scale)
            self._mtu_sample_count = self._set_up_stream(settings.stream_arguments)
            cleanup.pop_all()
        self.transport_sample_count = self._profile.transport_buffer_count * self._mtu_sample_count
        self._buffer: IqSamples = np.empty(
            (max(round(_READ_DURATION_S * self.sample_rate_hz), 1), 2), self._scaler.dtype
        )

    def create_timeline(self) -> Timeline:
        """Return an empty timeline for this radio's sample rate and buffer sizes."""
        buffer_count = self._profile.max_buffer_count
        max_backlog_count = buffer_count * self._mtu_sample_count if buffer_count else None
        return Timeline(self.sample_rate_hz, self.transport_sample_count, max_backlog_count)

    def close(self) -> None:
        """Close the stream and the device."""
        if self._stream is not None:
            with suppress(RuntimeError):  # the radio may be disconnected
                if self._is_active:
                    self._device.deactivateStream(self._stream)
            with suppress(RuntimeError):
                self._device.closeStream(self._stream)
            self._stream = None
        self._device.close()

    def tune(self, center_hz: float) -> float:
        """Tune to `center_hz` and return the actual frequency. Buffered samples are still from the previous one."""
        check_tunable(center_hz, self.capabilities.tuning_hz)
        with _translate_driver_errors():
            self._select_antenna(center_hz)
            self._device.setFrequency(*self._rx_channel, center_hz)
            reached_hz = float(self._device.getFrequency(*self._rx_channel))
        if not abs(reached_hz - center_hz) <= _RELATIVE_TOLERANCE * self.sample_rate_hz:
            raise InputError(f"the radio cannot tune to {center_hz / 1e6:g} MHz; it tuned to {reached_hz / 1e6:g} MHz")
        return reached_hz

    def read(self) -> ReadResult:
        """Read the next few milliseconds of samples. The first call activates the stream."""
        api = self._api
        deadline_s = time.monotonic() + _IDLE_TIMEOUT_S
        with _translate_driver_errors():
            if not self._is_active:
                if error_code := self._device.activateStream(self._stream):
                    raise UnavailableError(f"the stream did not start: {api.errToStr(error_code)}")
                self._is_active = True
            while time.monotonic() < deadline_s:
                if self._has_pending_loss and not self._has_timestamps:
                    self._drain_stream()
                result = self._read_stream(_READ_TIMEOUT_US)
                if result.ret > 0:
                    self._has_timestamps = bool(result.flags & api.SOAPY_SDR_HAS_TIME)
                    self._has_timestamps &= not self._profile.has_invalid_timestamps
                    follows_loss = self._has_pending_loss
                    self._has_pending_loss = bool(result.flags & api.SOAPY_SDR_END_ABRUPT)
                    iq_samples = self._scaler.scale_samples(self._buffer[: result.ret])
                    if self._swap_iq:
                        iq_samples = swap_components(iq_samples)
                    return ReadResult(iq_samples, result.timeNs if self._has_timestamps else None, follows_loss)
                if result.ret in (api.SOAPY_SDR_OVERFLOW, api.SOAPY_SDR_CORRUPTION):
                    self._has_pending_loss = True
                elif result.ret not in (0, api.SOAPY_SDR_TIMEOUT):
                    raise UnavailableError(f"the stream failed: {api.errToStr(result.ret)}")
        raise UnavailableError(f"the radio delivered no samples for {_IDLE_TIMEOUT_S:g} s")

    def _read_stream(self, timeout_us: int) -> Any:
        return self._device.readStream(self._stream, [self._buffer], len(self._buffer), timeoutUs=timeout_us)

    def _drain_stream(self) -> None:
        """Discard the driver's buffered samples: without timestamps, only the time of a new sample is known."""
        deadline_s = time.monotonic() + _MAX_DRAIN_S
        while self._read_stream(0).ret > 0 and time.monotonic() < deadline_s:
            pass

    def _set_sample_rate(self, requested_hz: float | None) -> float:
        """Request the rate and return the one read back, since a driver's list may omit supported rates."""
        listed_hz = self.capabilities.sample_rates_hz
        rate_hz = requested_hz
        if rate_hz is None:
            rate_hz = self._profile.sample_rate_hz or clamp_to_ranges(_DEFAULT_RATE_HZ, listed_hz)
        error_message = (
            f"the radio has no sample rate of {rate_hz / 1e6:g} MS/s; it has {format_ranges(listed_hz, 1e6)} MS/s"
        )
        if not 0 < rate_hz < math.inf:
            raise InputError(error_message)
        try:
            self._device.setSampleRate(*self._rx_channel, rate_hz)
        except RuntimeError:
            if clamp_to_ranges(rate_hz, listed_hz) == rate_hz:
                raise
            raise InputError(error_message) from None
        actual_hz = float(self._device.getSampleRate(*self._rx_channel))
        if requested_hz is not None and not abs(actual_hz - requested_hz) <= _RELATIVE_TOLERANCE * requested_hz:
            raise InputError(f"{error_message}, and selected {actual_hz / 1e6:g} MS/s")
        # A continuous range states the hardware's limits, and a driver that echoes the request gives no other evidence.
        self.capabilities = read_capabilities(self._device)
        listed_hz = self.capabilities.sample_rates_hz
        if listed_hz and (self._profile.echoes_sample_rate or any(low < high for low, high in listed_hz)):
            min_hz = min(low for low, _ in listed_hz)
            max_hz = max(high for _, high in listed_hz)
            if not (1 - _RELATIVE_TOLERANCE) * min_hz <= actual_hz <= (1 + _RELATIVE_TOLERANCE) * max_hz:
                raise InputError(error_message)
        return actual_hz

    def _set_bandwidth(self) -> float:
        """Select the widest filter that does not exceed the sample rate, and return its bandwidth as read back."""
        rate_hz = self.sample_rate_hz
        listed_hz = self.capabilities.bandwidths_hz
        if self._profile.has_continuous_bandwidth:
            self._device.setBandwidth(*self._rx_channel, rate_hz)
        elif listed_hz:  # not every driver's filter follows the rate
            max_hz = rate_hz * (1 + 1e-6)  # a rate may be read back a few hertz below a filter step
            candidates_hz = [max(low, min(high, rate_hz)) for low, high in listed_hz if low <= max_hz]
            self._device.setBandwidth(*self._rx_channel, max(candidates_hz, default=min(listed_hz)[0]))
        bandwidth_hz = float(self._device.getBandwidth(*self._rx_channel))
        return bandwidth_hz if bandwidth_hz > 0 else rate_hz  # SoapySDR returns 0 if there is no filter control

    def _set_antenna(self, antenna: str | None) -> None:
        antennas = self.capabilities.antennas
        antenna_by_hz = self._profile.antenna_by_min_frequency_hz
        if antenna is not None:
            if antenna not in antennas:
                raise InputError(f"the radio has no antenna {antenna!r}; it has {', '.join(antennas)}")
            self._device.setAntenna(*self._rx_channel, antenna)
        is_automatic = antenna is None and "Auto" not in antennas and set(antenna_by_hz.values()) <= set(antennas)
        self._antenna_by_min_frequency_hz = antenna_by_hz if is_automatic else {}
        self._antenna = antenna

    def _select_antenna(self, center_hz: float) -> None:
        if limits_hz := [min_hz for min_hz in self._antenna_by_min_frequency_hz if min_hz <= center_hz]:
            antenna = self._antenna_by_min_frequency_hz[max(limits_hz)]
            if antenna != self._antenna:
                self._device.setAntenna(*self._rx_channel, antenna)
                self._antenna = antenna

    def _set_gain(self, gain_db: Gain | None) -> None:
        """Set a total gain alone, or set named stages after the driver's default."""
        if self._device.hasGainMode(*self._rx_channel):
            self._device.setGainMode(*self._rx_channel, False)  # automatic gain would make powers meaningless
        if gain_db is None or isinstance(gain_db, Mapping):
            default_db = self._profile.gain_db
            self._apply_gain(sum(self.capabilities.gains_db[0]) / 2 if default_db is None else default_db)
        if gain_db is not None:
            self._apply_gain(gain_db)

    def _apply_gain(self, gain_db: Gain) -> None:
        if not isinstance(gain_db, Mapping):
            check_in_ranges("gain", gain_db, self.capabilities.gains_db, "dB")
            self._device.setGain(*self._rx_channel, float(gain_db))
            return
        stage_names = {name.lower(): name for name in self.capabilities.stage_gains_db}
        for requested_name, stage_db in gain_db.items():
            if (name := stage_names.get(requested_name.lower())) is None:
                available = ", ".join(stage_names.values()) or "only a total gain"
                raise InputError(f"the radio has no gain stage {requested_name!r}; it has {available}")
            check_in_ranges(f"{name} gain", stage_db, self.capabilities.stage_gains_db[name], "dB")
            self._device.setGain(*self._rx_channel, name, float(stage_db))

    def _set_up_stream(self, overrides: Mapping[str, str]) -> int:
        """Create the stream without starting it, and return its MTU in samples."""
        arguments = {**self._profile.stream_arguments, **{key: str(value) for key, value in overrides.items()}}
        with _translate_argument_errors("stream"):
            self._stream = self._device.setupStream(self._api.SOAPY_SDR_RX, self._scaler.format, [CHANNEL], arguments)
        return int(self._device.getStreamMTU(self._stream))


@contextmanager
def _translate_driver_errors() -> Iterator[None]:
    """Raise a driver's std::runtime_error as UnavailableError."""
    try:
        yield
    except RuntimeError as error:
        raise UnavailableError(str(error).strip().partition("\n")[0]) from None


@contextmanager
def _translate_argument_errors(kind: str) -> Iterator[None]:
    """Raise a driver's std::invalid_argument or std::out_of_range, as from parsing a number, as InputError."""
    try:
        yield
    except (ValueError, IndexError) as error:
        raise InputError(f"the driver rejected the value of a {kind} argument ({str(error).strip()})") from None
