"""Conversion between the types of emitter localization and protobuf messages."""

from collections.abc import Sequence

import numpy as np

from radioscape.radiomap.sensing.association import BURST_DTYPE, ObservationWindow
from radioscape.radiomap.sensing.sensors import Sensors
from radioscape.v1.radiomap_pb2 import PlacedSensor
from radioscape.v1.spectrum_pb2 import Sightings


def encode_sensors(sensors: Sensors) -> list[PlacedSensor]:
    rows = zip(sensors.names, sensors.xy_m.tolist(), sensors.gain_offset_db.tolist(), strict=True)
    return [PlacedSensor(name=name, x_m=x_m, y_m=y_m, gain_offset_db=gain_db) for name, (x_m, y_m), gain_db in rows]


def decode_sensors(messages: Sequence[PlacedSensor]) -> Sensors:
    xy_m = np.array([(sensor.x_m, sensor.y_m) for sensor in messages])
    gain_offset_db = np.array([sensor.gain_offset_db for sensor in messages])
    return Sensors(tuple(sensor.name for sensor in messages), xy_m, gain_offset_db)


def decode_observation_window(sensor_index: int, sightings: Sightings) -> ObservationWindow:
    rate_hz = sightings.source.sample_rate_hz
    start_s = sightings.start_time.ToNanoseconds() / 1e9
    stream_start_s = start_s - sightings.start_sample / rate_hz  # burst times are relative to the stream's first sample
    rows = [
        (
            burst.technology.encode(),
            stream_start_s + burst.start_s,
            burst.duration_s,
            (burst.low_hz + burst.high_hz) / 2,
            burst.high_hz - burst.low_hz,
            burst.power_dbfs,
        )
        for burst in sightings.bursts
    ]
    band_hz = sightings.center_hz - rate_hz / 2, sightings.center_hz + rate_hz / 2
    end_s = stream_start_s + sightings.end_sample / rate_hz
    return ObservationWindow(
        sensor_index, start_s, end_s, *band_hz, np.array(rows, BURST_DTYPE), sightings.source.simulated
    )
