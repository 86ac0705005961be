import pytest

from radioscape._core.channels import format_channel, format_channel_id, get_band, get_channel_plan, is_channel_observed


@pytest.mark.parametrize(
    ("center_mhz", "expected"),
    [
        (2402, "0 (LE 37)"),
        (2404, "2 (LE 0)"),
        (2424, "22 (LE 10)"),
        (2425, "23"),
        (2426, "24 (LE 38)"),
        (2428, "26 (LE 11)"),
        (2478, "76 (LE 36)"),
        (2480, "78 (LE 39)"),
    ],
)
def test_bluetooth_channel_shows_le_index(center_mhz, expected):
    center_hz = center_mhz * 1e6
    assert format_channel("bluetooth", get_channel_plan("bluetooth")[center_hz], get_band(center_hz)) == expected


@pytest.mark.parametrize("technology", ["wifi", "bluetooth", "zigbee"])
def test_channel_names_and_ids_are_unique(technology):
    channels = [(channel, get_band(center_hz)) for center_hz, channel in get_channel_plan(technology).items()]
    assert len({format_channel(technology, *channel) for channel in channels}) == len(channels)
    assert len({format_channel_id(*channel) for channel in channels}) == len(channels)


def test_channel_of_another_band_is_not_observed():
    assert is_channel_observed("wifi", 1, "6GHz", 5955e6, 20e6)
    assert not is_channel_observed("wifi", 1, "2.4GHz", 5955e6, 20e6)
