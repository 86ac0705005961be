"""Readers of nodes, link measurements and positions, from files and from packet streams."""

from radioscape.tracking.reading.assembler import Assembler
from radioscape.tracking.reading.files import read_links
from radioscape.tracking.reading.packets import Packet, Tally
from radioscape.tracking.reading.positions import read_nodes, read_positions, read_waypoints

__all__ = ["Assembler", "Packet", "Tally", "read_links", "read_nodes", "read_positions", "read_waypoints"]
