"""Frequency bands and channel numbers of Wi-Fi, Bluetooth and Zigbee."""

from functools import cache, lru_cache

_ISM_HZ = (2400e6, 2500e6)
BANDS_HZ = {
    "wifi": (_ISM_HZ, (4900e6, 7125e6)),
    "bluetooth": ((2400e6, 2483.5e6),),
    "zigbee": ((2400e6, 2483.5e6),),
}
WIDTH_HZ = {"wifi": 17e6, "bluetooth": 1e6, "zigbee": 2e6}
# The maximum offset of a burst's center frequency from its channel's. For Wi-Fi the channel is fitted instead.
TOLERANCE_HZ = {"bluetooth": 0.5e6, "zigbee": 1e6}

BAND_2_4_GHZ = "2.4GHz"
BAND_5_GHZ = "5GHz"
BAND_6_GHZ = "6GHz"  # reuses Wi-Fi channel numbers of both other bands
_MIN_5_GHZ_HZ = 4900e6
_MIN_6_GHZ_HZ = 5925e6  # the lower edge of U-NII-5

# LE channel indices in order of frequency, 2 MHz apart (Bluetooth Core Specification, volume 6, part B, 1.4.1).
_LE_CHANNELS = (37, *range(11), 38, *range(11, 37), 39)


@cache
def get_channel_plan(technology: str) -> dict[float, int]:
    """Return the channel numbers of `technology` by center frequency in Hz, in ascending order of frequency.

    Bluetooth uses the Classic channels, 1 MHz apart. LE uses the even ones, and advertises on 0, 24 and 78.
    A 40 MHz Wi-Fi packet is assigned the channel at its center frequency.
    """
    if technology == "wifi":
        plan = {2407e6 + 5e6 * number: number for number in range(1, 14)} | {2484e6: 14}
        plan |= {5000e6 + 5e6 * number: number for number in (*range(32, 145, 2), *range(149, 182, 2))}
        return plan | {5950e6 + 5e6 * number: number for number in range(1, 234, 2)}
    if technology == "bluetooth":
        return {2402e6 + 1e6 * number: number for number in range(79)}
    if technology == "zigbee":
        return {2405e6 + 5e6 * (number - 11): number for number in range(11, 27)}
    return {}


def get_band(frequency_hz: float) -> str:
    """Return the band of a frequency on a channel. Only a band and a number together identify a Wi-Fi channel."""
    if frequency_hz >= _MIN_6_GHZ_HZ:
        return BAND_6_GHZ
    return BAND_5_GHZ if frequency_hz >= _MIN_5_GHZ_HZ else BAND_2_4_GHZ


@lru_cache(4096)
def get_channel_centers_hz(technology: str, channel: int) -> dict[str, float]:
    """Return the center frequency of this channel number in each band that uses it."""
    return {
        get_band(center_hz): center_hz
        for center_hz, number in get_channel_plan(technology).items()
        if number == channel
    }


def format_channel(technology: str, channel: int, band: str) -> str:
    """Return a channel as it is displayed, such as "6", "1 (6 GHz)" or "24 (LE 38)"."""
    if technology == "bluetooth" and channel in range(0, 2 * len(_LE_CHANNELS), 2):
        return f"{channel} (LE {_LE_CHANNELS[channel // 2]})"
    return f"{channel} (6 GHz)" if band == BAND_6_GHZ else str(channel)


def format_channel_id(channel: int, band: str) -> str:
    """Return the identifier of a channel in signal names and metric labels, such as "6" or "6g-1"."""
    return f"6g-{channel}" if band == BAND_6_GHZ else str(channel)


@lru_cache(4096)
def is_channel_observed(technology: str, channel: int, band: str, tuned_hz: float, observed_width_hz: float) -> bool:
    """Test whether the channel's center is within `observed_width_hz / 2` of `tuned_hz`. `band=""` matches any band."""
    return any(
        abs(center_hz - tuned_hz) <= observed_width_hz / 2
        for channel_band, center_hz in get_channel_centers_hz(technology, channel).items()
        if band in ("", channel_band)
    )
