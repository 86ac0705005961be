"""Default settings and known deviations of SoapySDR's drivers, each with its source."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Gain = float | Mapping[str, float]
"""The total gain in dB, which the driver distributes, or the gain in dB of each named stage."""


@dataclass(frozen=True)
class DriverProfile:
    """What a driver does not report, or reports incorrectly. The field defaults apply to an unknown driver."""

    install_hint: str = ""
    sample_rate_hz: float | None = None  # None selects the listed rate nearest to 20 MS/s
    gain_db: Gain | None = None  # None selects the middle of the total range
    device_arguments: Mapping[str, str] = field(default_factory=dict)
    stream_arguments: Mapping[str, str] = field(default_factory=dict)
    antenna_by_min_frequency_hz: Mapping[float, str] = field(default_factory=dict)
    transport_buffer_count: int = 4  # MTU-sized buffers between the converter and the driver; libhackrf's count
    max_buffer_count: int | None = None  # MTU-sized buffers that can be unread before samples are dropped
    echoes_sample_rate: bool = False  # getSampleRate returns the request, whatever the hardware did
    has_continuous_bandwidth: bool = False  # although the driver lists discrete values
    has_invalid_timestamps: bool = False


# Keys are `driver`, or `driver/type`, of an enumeration result.
DRIVER_PROFILES = {
    "uhd": DriverProfile(install_hint="Debian's package is soapysdr-module-uhd"),
    "uhd/b200": DriverProfile(
        # SoapyUHD 0.4.1 getSampleRateRange lists the divisors of the current master clock, but UHD 4.3 selects the
        # clock for the requested rate (usrp_b200.dox). That page also advises at least half of the gain range.
        sample_rate_hz=20e6,
        # UHD 4.3 b200_impl.cpp queues 16 frames of 8,176 bytes: 1.6 ms at 20 MS/s, below Python's 5 ms switch
        # interval. 512 frames hold 52 ms in 4 MB.
        device_arguments={"num_recv_frames": "512"},
    ),
    "plutosdr": DriverProfile(
        install_hint="Debian 12 has no package for it, so build https://github.com/pothosware/SoapyPlutoSDR",
        # Analog Devices' specification: USB 2.0 "streams up to 4MSPS with no dropped samples". SoapyPlutoSDR lists
        # up to 61.44 MS/s, and its rx_streamer::recv returns neither overflows nor timestamps.
        sample_rate_hz=4e6,
        # DEFAULT_RX_BUFFER_SIZE in PlutoSDR_Streaming.cpp. The automatic size at 4 MS/s doubles each retune's delay.
        stream_arguments={"bufflen": "65536"},
        # NB_BLOCKS in libiio 0.24 local.c is 4, on the device. The host holds one more.
        transport_buffer_count=5,
        max_buffer_count=5,
        # PlutoSDR_Settings.cpp: listBandwidths ends at 10 MHz, but setBandwidth writes any value to rf_bandwidth,
        # and getBandwidth reads it from the device.
        has_continuous_bandwidth=True,
    ),
    "hackrf": DriverProfile(
        install_hint="Debian's package is soapysdr-module-hackrf",
        # HackRF 2022.09.1 docs/source/troubleshooting.rst. SoapyHackRF's setGain enables AMP at mid-range.
        gain_db={"LNA": 16, "VGA": 16, "AMP": 0},
        # BUF_NUM in SoapyHackRF 0.3.3 is 15, and TRANSFER_COUNT in libhackrf is 4.
        max_buffer_count=19,
        echoes_sample_rate=True,  # HackRF_Settings.cpp
    ),
    "lime": DriverProfile(
        install_hint="Debian's package is soapysdr-module-lms7",
        gain_db=32,  # LimeSuite 22.09 SoapyLMS7/Settings.cpp, the constructor
        # A LimeSDR-USB starts on LNAL, which its quick start guide gives for below 1.5 GHz, as quoted in
        # https://github.com/jopohl/urh/issues/297. A Mini has no LNAL, and selects its own path (LimeSDR_mini.cpp).
        antenna_by_min_frequency_hz={0: "LNAL", 1.5e9: "LNAH"},
    ),
    "rtlsdr": DriverProfile(
        install_hint="Debian's package is soapysdr-module-rtlsdr",
        sample_rate_hz=2.4e6,  # librtlsdr 0.6.0 rtl-sdr.h expects sample loss above this rate
        # SoapyRTLSDR 0.3.3 has 15 buffers of 262,144 bytes. The same total in quarter-size buffers shortens a retune.
        stream_arguments={"bufflen": "65536", "buffers": "60"},
        # Its rx_callback adds bytes, not samples, to `ticks`, so each buffer appears to follow a gap.
        has_invalid_timestamps=True,
    ),
    "bladerf": DriverProfile(
        install_hint="Debian's package is soapysdr-module-bladerf",
        # SoapyBladeRF 0.4.1 bladeRF_Streaming.cpp has 32 buffers of 4,096 samples: 6.6 ms at 20 MS/s. These hold 52 ms.
        stream_arguments={"buffers": "64", "buflen": "16384"},
    ),
}


def get_driver_profile(arguments: Mapping[str, str]) -> DriverProfile:
    """Return the profile for a device's SoapySDR arguments. A SoapyRemote device has the remote driver's."""
    driver = arguments.get("remote:driver") or arguments.get("driver", "")
    device_type = arguments.get("remote:type") or arguments.get("type", "")
    return DRIVER_PROFILES.get(f"{driver}/{device_type}") or DRIVER_PROFILES.get(driver, DriverProfile())
