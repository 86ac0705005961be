"""Live sources of frames: a serial port, a pipe or an MQTT broker."""

from radioscape.tracking.live.sources import is_live, open_source

__all__ = ["is_live", "open_source"]
