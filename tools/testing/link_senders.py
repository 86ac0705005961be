"""Test doubles for a sensor network: encoded packets, a pseudo-terminal and a real Mosquitto broker."""

import getpass
import os
import shutil
import struct
import tty

import numpy as np
from paho.mqtt import publish

from radioscape.tracking.links import Nodes
from tools.testing.processes import Process, find_free_port, wait_until

NODES = Nodes(("1", "2", "3", "4"), np.array([[0.0, 0], [4, 0], [4, 3], [0, 3]]))
NODES_CSV = "node,x_m,y_m\n1,0,0\n2,4,0\n3,4,3\n4,0,3\n"
PAIRS = [(sender, receiver) for sender in range(1, 5) for receiver in range(1, 5) if sender != receiver]


def get_expected_rssi_dbm(sender, receiver, channel=0):
    """Return an RSSI that is unique to the link, so that a value in the wrong column is detected."""
    return -20 - 4 * sender - receiver - 20 * (int(channel or 0) % 5)


def assert_rssi_matches_links(frames, min_received_fraction=1.0):
    expected = np.array(
        [get_expected_rssi_dbm(int(link.sender), int(link.receiver), link.channel) for link in frames.links]
    )
    is_expected = frames.rssi_dbm == expected
    assert (is_expected | np.isnan(frames.rssi_dbm)).all()
    assert is_expected.mean() >= min_received_fraction


def build_text_line(time_ms, channels=1):
    rssi_values = [get_expected_rssi_dbm(*pair, channel) for channel in range(channels) for pair in PAIRS]
    return " ".join(map(str, [*rssi_values, time_ms])).encode() + b"\n"


def build_spin_packets(channels, counter=0):
    """Return one multi-Spin round of four packets for each of `channels`."""
    packets = []
    for previous_channel, channel in zip([None, *channels], channels, strict=False):
        for node in range(1, 5):
            sender_channels = [
                channel if sender < node else previous_channel if sender > node else None for sender in range(1, 5)
            ]
            rssi_values = [
                127 if sender_channel is None else get_expected_rssi_dbm(sender, node, sender_channel)
                for sender, sender_channel in enumerate(sender_channels, 1)
            ]
            packets.append(
                struct.pack("<HB4bB", (counter + len(packets)) % 2**16, node, *rssi_values, channel) + b"\xef\xbe"
            )
    return packets


class PseudoTerminal:
    """A serial device at a symlink that is stable across reconnections, like those in /dev/serial/by-id."""

    def __init__(self, path):
        self.path = path
        self.plug()

    def plug(self):
        self._master_fd, self._slave_fd = os.openpty()
        tty.setraw(self._slave_fd)
        self.path.symlink_to(os.ttyname(self._slave_fd))

    def write(self, content):
        os.write(self._master_fd, content)

    def unplug(self):
        self.path.unlink()
        os.close(self._master_fd)
        os.close(self._slave_fd)


def find_program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin:/opt/homebrew/sbin")
    assert path, "run `make mosquitto`"
    return path


class Broker(Process):
    def __init__(self, directory, *settings):
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}/links/#"
        lines = [f"user {getpass.getuser()}", "log_type all", f"listener {self.port} 127.0.0.1"]
        (directory / "mosquitto.conf").write_text("\n".join([*lines, *(settings or ["allow_anonymous true"]), ""]))
        super().__init__([find_program("mosquitto"), "-c", directory / "mosquitto.conf"], directory / "mosquitto.log")

    def __enter__(self):
        self.launch()
        self.wait_for_log(" running")
        return self

    def __exit__(self, *_):
        self.kill()

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log_path.read_text(), 20)

    def publish(self, *payloads, retain=False, **options):
        messages = [("links/a", payload, 1, retain) for payload in payloads]
        publish.multiple(messages, "127.0.0.1", self.port, **options)
