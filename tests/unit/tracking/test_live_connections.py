"""Connection setup of serial ports and MQTT sessions."""

import os
import termios
from contextlib import closing

import pytest
import serial

from radioscape.errors import InputError
from radioscape.tracking.live.decoder import MessageDecoder
from radioscape.tracking.live.listener import MessageSplitter, ReceiveQueue, listen_to_port
from radioscape.tracking.live.mqtt import listen_to_topic
from radioscape.tracking.reading import Tally
from tools.testing.link_senders import NODES, Broker, PseudoTerminal
from tools.testing.processes import wait_until


def test_serial_port_keeps_modem_lines_asserted_through_close_and_replug(tmp_path, monkeypatch):
    """A pseudo-terminal has no modem lines, so this checks the requested states and the HUPCL flag."""
    terminal = PseudoTerminal(tmp_path / "port")
    tally = Tally()
    line_states = set()
    open_port = serial.Serial.open

    def open_with_hardware_defaults(port):
        open_port(port)
        line_states.add((port.dtr, port.rts))
        attributes = termios.tcgetattr(port.fileno())
        attributes[2] |= termios.HUPCL
        termios.tcsetattr(port.fileno(), termios.TCSANOW, attributes)

    def is_hangup_on_close_set():
        with closing(os.fdopen(os.open(terminal.path, os.O_RDONLY | os.O_NOCTTY), "rb")) as file:
            return bool(termios.tcgetattr(file)[2] & termios.HUPCL)

    monkeypatch.setattr(serial.Serial, "open", open_with_hardware_defaults)
    queue = ReceiveQueue(tally)
    with listen_to_port(
        str(terminal.path), 38_400, MessageSplitter(MessageDecoder(NODES, tally).spin_decoder, tally), queue
    ):
        assert not is_hangup_on_close_set()
        terminal.unplug()
        terminal.plug()
        wait_until(lambda: "the port has reconnected" in queue.pending_warnings, 20)
    assert not is_hangup_on_close_set()
    assert line_states == {(True, True)}
    terminal.unplug()


def test_mqtt_client_id_is_read_from_environment(tmp_path, monkeypatch):
    tally = Tally()
    with Broker(tmp_path, "allow_anonymous true", "clientid_prefixes hall-") as broker:
        with (
            pytest.raises(InputError, match="RADIOSCAPE_MQTT_CLIENT_ID"),
            listen_to_topic(broker.url, queue := ReceiveQueue(tally), tally),
        ):
            raise queue.error
        monkeypatch.setenv("RADIOSCAPE_MQTT_CLIENT_ID", "hall-gateway")
        with listen_to_topic(broker.url, queue := ReceiveQueue(tally), tally):
            broker.wait_for_log("Sending SUBACK to hall-gateway")
        assert queue.error is None
