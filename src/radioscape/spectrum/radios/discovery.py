"""Discovery of SoapySDR's Python binding, of connected radios, and of their capabilities."""

import ctypes
import importlib
import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any

from radioscape.errors import InputError, MissingExtraError, UnavailableError
from radioscape.spectrum.radios.address import format_address, parse_address
from radioscape.spectrum.radios.profiles import get_driver_profile

Ranges = tuple[tuple[float, float], ...]
"""(minimum, maximum) pairs, which are equal for a discrete value. Empty if the driver reports no range."""

CHANNEL = 0  # only the first receive channel is used
_MAX_LISTED_RANGES = 12  # in a message
_IDENTIFIER_KEYS = (
    "serial",
    "uri",
    "addr",
    "device_id",
    "label",
)  # in order of preference; drivers report different keys
_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# pip cannot install the binding. Debian, Fedora, Homebrew and `make install` use these directories, which are not on a
# virtual environment's path.
_SYSTEM_PACKAGE_DIRECTORIES = (
    "/usr/lib/python3/dist-packages",
    f"/usr/lib64/python{_PYTHON_VERSION}/site-packages",
    f"/opt/homebrew/lib/python{_PYTHON_VERSION}/site-packages",
    f"/usr/local/lib/python{_PYTHON_VERSION}/site-packages",
    f"/usr/local/lib/python{_PYTHON_VERSION}/dist-packages",
)


@cache
def import_soapy() -> Any:
    """Import SoapySDR from this environment, or else from the system. Raise MissingExtraError if neither has it."""
    sys.path.extend(
        _SYSTEM_PACKAGE_DIRECTORIES
    )  # last, and only for this import, so that no other system package leaks in
    try:
        return importlib.import_module("SoapySDR")
    except ImportError as error:
        raise MissingExtraError(
            f"radios need SoapySDR's binding for Python {_PYTHON_VERSION} ({error}):"
            " `sudo apt install python3-soapysdr soapysdr-module-all` if that is the system's version,"
            " or else `conda install -c conda-forge soapysdr`"
        ) from None
    finally:
        del sys.path[-len(_SYSTEM_PACKAGE_DIRECTORIES) :]


def get_native_format(device: Any, direction: int, channel: int) -> tuple[str, float]:
    """Return the native stream format and its full scale. The 0.8 binding cannot pass a `double &`, so use ctypes."""
    # Except on Windows, symbol lookup in the extension module resolves to the library that it is linked against.
    library = ctypes.CDLL("SoapySDR.dll" if sys.platform == "win32" else import_soapy()._SoapySDR.__file__)
    get_stream_format = library.SoapySDRDevice_getNativeStreamFormat
    full_scale = ctypes.c_double()
    get_stream_format.restype = ctypes.c_void_p
    name_pointer = get_stream_format(
        ctypes.c_void_p(int(device.this)), direction, ctypes.c_size_t(channel), ctypes.byref(full_scale)
    )
    if not name_pointer:
        raise RuntimeError("the driver reports no native sample format")
    try:
        return ctypes.string_at(name_pointer).decode(errors="replace"), full_scale.value
    finally:
        library.SoapySDR_free(ctypes.c_void_p(name_pointer))


@dataclass(frozen=True)
class RadioCapabilities:
    """The supported settings of a radio's first receive channel."""

    tuning_hz: Ranges
    sample_rates_hz: Ranges
    bandwidths_hz: Ranges
    gains_db: Ranges
    antennas: tuple[str, ...]
    native_format: str  # SoapySDR's name, such as CS16
    full_scale: float
    simulated: bool
    stage_gains_db: dict[str, Ranges]  # by stage name


def read_capabilities(device: Any) -> RadioCapabilities:
    """Query an open SoapySDR `device`. Raise InputError if it has no receive channel."""
    rx_channel = import_soapy().SOAPY_SDR_RX, CHANNEL
    if not device.getNumChannels(import_soapy().SOAPY_SDR_RX):
        raise InputError("the radio has no receive channel")
    sample_format, full_scale = get_native_format(device, *rx_channel)
    return RadioCapabilities(
        tuning_hz=_convert_ranges(device.getFrequencyRange(*rx_channel)),
        sample_rates_hz=_convert_ranges(device.getSampleRateRange(*rx_channel)),
        bandwidths_hz=_convert_ranges(device.getBandwidthRange(*rx_channel)),
        gains_db=_convert_ranges([device.getGainRange(*rx_channel)]),
        antennas=tuple(device.listAntennas(*rx_channel)),
        native_format=sample_format,
        full_scale=full_scale,
        simulated=dict(device.getHardwareInfo()).get("simulated") == "true",
        stage_gains_db={
            name: _convert_ranges([device.getGainRange(*rx_channel, name)]) for name in device.listGains(*rx_channel)
        },
    )


def clamp_to_ranges(value: float, ranges: Ranges) -> float:
    """Return the value in `ranges` that is nearest to `value`, or `value` if `ranges` is empty."""
    candidates = (min(max(value, low), high) for low, high in ranges)
    return min(candidates, key=lambda candidate: abs(candidate - value), default=value)


def check_in_ranges(setting_name: str, value: float, ranges: Ranges, unit: str, scale: float = 1.0) -> None:
    """Raise InputError if `value` is outside `ranges`. The message divides values by `scale` to give `unit`."""
    if not math.isclose(clamp_to_ranges(value, ranges), value):
        supported_ranges = format_ranges(ranges, scale)
        raise InputError(
            f"the radio has no {setting_name} of {value / scale:g} {unit}; it has {supported_ranges} {unit}"
        )


def check_tunable(center_hz: float, tuning_hz: Ranges) -> None:
    """Raise InputError if `center_hz` is outside the ranges in `tuning_hz`."""
    check_in_ranges("centre frequency", center_hz, tuning_hz, "MHz", 1e6)


def format_ranges(ranges: Ranges, scale: float = 1.0) -> str:
    """Return `ranges`, divided by `scale`, as text. A long list is summarized."""
    if len(ranges) > _MAX_LISTED_RANGES:
        return f"{len(ranges)} steps from {min(ranges)[0] / scale:g} to {max(ranges)[1] / scale:g}"
    return ", ".join(f"{low / scale:g}" + f" to {high / scale:g}" * (high != low) for low, high in ranges)


def _convert_ranges(soapy_ranges: Iterable[Any]) -> Ranges:
    return tuple((soapy_range.minimum(), soapy_range.maximum()) for soapy_range in soapy_ranges)


@dataclass(frozen=True)
class RadioInfo:
    """An enumerated radio, with its capabilities or the error that occurred when opening it."""

    address: str
    label: str
    capabilities: RadioCapabilities | None  # None if it could not be opened
    error_message: str = ""


def list_radios(address_filter: str = "") -> list[RadioInfo]:
    """Return the radios that match `address_filter`, opening each briefly. `driver=` searches only that driver."""
    return [_describe_radio(match) for match in _enumerate_devices(parse_address(address_filter))]


def find_device(arguments: Mapping[str, str]) -> dict[str, str]:
    """Return the arguments that open the first matching device, including its driver's default arguments."""
    if not (matches := _enumerate_devices(arguments)):
        if error_message := describe_missing_driver(arguments):
            raise InputError(error_message)
        raise UnavailableError("no such radio is plugged in; `radioscape radios` lists them")
    if "serial" in arguments and len({match.get("serial") for match in matches}) > 1:
        serials = ", ".join(match.get("serial", "") for match in matches)
        raise InputError(f"serial={arguments['serial']} matches several radios: {serials}; give more digits")
    serial = {"serial": matches[0]["serial"]} if "serial" in matches[0] else {}
    return {**get_driver_profile(matches[0]).device_arguments, **matches[0], **arguments, **serial}


def describe_missing_driver(arguments: Mapping[str, str]) -> str:
    """Return an error message if no loaded module provides the requested driver, otherwise an empty string."""
    api = import_soapy()
    driver = arguments.get("driver")
    load_results = [dict(api.getLoaderResult(path)) for path in api.listModules()]
    installed_drivers = sorted({name for result in load_results for name, error in result.items() if not error})
    if driver is None or driver in installed_drivers:
        return ""
    if load_error := next((result[driver] for result in load_results if driver in result), None):
        return f"SoapySDR's module for driver={driver} did not load: {load_error}"
    message = f"SoapySDR has no module for driver={driver} (installed: {', '.join(installed_drivers) or 'none'})"
    return "; ".join(filter(None, [message, get_driver_profile(arguments).install_hint]))


def _enumerate_devices(arguments: Mapping[str, str]) -> list[dict[str, str]]:
    """Return the matching devices. If none has the exact serial, match its suffix, which hackrf_transfer accepts."""
    enumerate_devices = import_soapy().Device.enumerate
    matches = [dict(match) for match in enumerate_devices(dict(arguments))]
    if suffix := arguments.get("serial", "").lower():
        if exact_matches := [match for match in matches if match.get("serial", suffix).lower() == suffix]:
            return exact_matches
        candidates = map(dict, enumerate_devices({key: value for key, value in arguments.items() if key != "serial"}))
        return [match for match in candidates if match.get("serial", "").lower().endswith(suffix)] or matches
    return matches


def _describe_radio(device_arguments: dict[str, str]) -> RadioInfo:
    identifier_keys = [
        key for key in _IDENTIFIER_KEYS if device_arguments.get(key) and "," not in device_arguments[key]
    ][:1]
    keys = [key for key in ("driver", "remote", "remote:driver", *identifier_keys) if key in device_arguments]
    address = format_address({key: device_arguments[key] for key in keys})
    label = device_arguments.get("label", "")
    try:
        with closing(import_soapy().Device(device_arguments)) as device:
            return RadioInfo(address, label, read_capabilities(device))
    except (RuntimeError, ValueError) as error:  # the device may be in use by another program
        return RadioInfo(address, label, None, str(error))
