import json
import subprocess
import threading
import time
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from radioscape.errors import InputError, UnavailableError
from radioscape.tracking.live import listener, open_source, sources
from radioscape.tracking.live.decoder import MessageDecoder
from radioscape.tracking.live.listener import MAX_LINE_BYTES, MessageSplitter
from radioscape.tracking.reading import Tally
from radioscape.tracking.reading.packets import concatenate_frames
from tools.testing.link_senders import (
    NODES,
    PAIRS,
    Broker,
    PseudoTerminal,
    assert_rssi_matches_links,
    build_spin_packets,
    build_text_line,
    find_program,
    get_expected_rssi_dbm,
)
from tools.testing.processes import wait_until


@contextmanager
def collect_frames(source):
    collector = SimpleNamespace(batches=[], tally=Tally())
    stop = threading.Event()
    frames = open_source(str(source), NODES, tally=collector.tally, stop=stop)
    thread = threading.Thread(target=lambda: [collector.batches.append(frame) for frame in frames])
    collector.wait_for_frames = lambda count: wait_until(lambda: len(collector.batches) >= count, 20)
    thread.start()
    try:
        if "://" not in str(source):  # opening a port flushes its input buffer
            wait_until(lambda: any(running_thread.name == "serial" for running_thread in threading.enumerate()), 20)
        yield collector
    finally:
        stop.set()
        thread.join()
    collector.frames = concatenate_frames(collector.batches)


@pytest.fixture
def terminal(tmp_path):
    terminal = PseudoTerminal(tmp_path / "port")
    yield terminal
    terminal.unplug()


def wait_for_warning(recwarn, text):
    return wait_until(lambda: any(text in str(warning.message) for warning in recwarn), 20)


def build_json_reports(time_s, **extra_fields):
    rssi_dbm = {
        node: {sender: get_expected_rssi_dbm(sender, node) for sender in range(1, 5) if sender != node}
        for node in range(1, 5)
    }
    return [
        json.dumps({"receiver": node, "rssi_dbm": rssi_dbm[node], "time_s": time_s, **extra_fields})
        for node in rssi_dbm
    ]


def test_serial_source_resumes_after_reconnection(terminal, recwarn):
    start_time_s = time.time()
    with collect_frames(terminal.path) as collector:
        terminal.write(
            build_text_line(0)[9:]
            + build_text_line(1)
            + b"\xff\xfe\0"
            + build_text_line(2)
            + b"booting\r\n"
            + build_text_line(3)
        )
        collector.wait_for_frames(3)
        with pytest.raises(InputError, match="another program is reading it"):
            next(open_source(str(terminal.path), NODES))
        terminal.unplug()
        wait_for_warning(recwarn, "the port has disconnected")
        terminal.plug()
        wait_for_warning(recwarn, "the port has reconnected")
        terminal.write(build_text_line(0) * 2)
        collector.wait_for_frames(4)
    assert (len(collector.frames), collector.tally.unreadable, collector.tally.repeated) == (4, 3, 1)
    assert (np.diff([start_time_s, *collector.frames.time_s, time.time() + 0.01]) > 0).all()
    assert_rssi_matches_links(collector.frames)


def test_serial_source_decodes_multi_spin(terminal):
    packets = build_spin_packets([10, 13] * 5)  # these channel bytes are also LF and CR
    with collect_frames(terminal.path) as collector:
        terminal.write(b"".join([*packets[:9], b"\xef\xbe\x01noise", *packets[9:]]))
        collector.wait_for_frames(5)  # the idle timeout flushes the last frame
    assert (len(collector.frames), collector.tally.unreadable) == (5, 1)
    assert_rssi_matches_links(collector.frames[:-1])


def test_serial_source_warns_when_all_bytes_are_invalid(terminal, recwarn, monkeypatch):
    monkeypatch.setattr(sources, "_NO_DATA_WARNING_S", -0.7)
    with collect_frames(terminal.path):
        terminal.write(b"\0\0\1\x7f\xc0\xc0\x0b\xef\xbe" * 100)
        wait_for_warning(recwarn, "seem to be from 3 multi-Spin nodes")


@given(st.lists(st.integers(0, 300), max_size=20))
def test_splitter_output_is_independent_of_chunking(split_offsets):
    messages = [
        *build_spin_packets([10, 13], 0x0A41),
        build_text_line(1),
        *build_spin_packets([11], 0xBEEF),
        build_text_line(2),
    ]
    content = b"\x80\x81".join(messages)
    tally = Tally()
    splitter = MessageSplitter(MessageDecoder(NODES, tally).spin_decoder, tally)
    received = [
        message
        for start, end in pairwise([0, *sorted(split_offsets), None])
        for message in splitter.add(content[start:end])
    ]
    assert (received, tally.unreadable) == (messages, len(messages) - 1)


@pytest.mark.parametrize("step", [64, 2**16, 2**22])
def test_splitter_skips_and_reports_oversized_line(step):
    content = b"-50 " * (MAX_LINE_BYTES // 3) + build_text_line(1) + build_text_line(2)
    tally = Tally()
    splitter = MessageSplitter(MessageDecoder(NODES, tally).spin_decoder, tally)
    received = [
        message for start in range(0, len(content), step) for message in splitter.add(content[start : start + step])
    ]
    assert (received, tally.unreadable, tally.last_error) == (
        [build_text_line(2)],
        1,
        "a line has more than 1,048,576 bytes",
    )


@given(st.binary() | st.text('{}[]":,.-0123 9e\nreceiver_dbm\0').map(str.encode))
def test_decoder_tolerates_arbitrary_messages(content):
    decoder = MessageDecoder(NODES, Tally())
    assert all(
        np.isfinite(frame.time_s) for frame in decoder.add(listener.ReceivedMessage(0, content)) + decoder.flush()
    )


def test_decoder_timestamps_frames_with_unix_measurement_time():
    decoder = MessageDecoder(NODES, Tally())
    messages = [
        listener.ReceivedMessage(1.8e9 + index / 2, report.encode())
        for index in range(9)
        for report in build_json_reports(7 + index / 2)
    ]
    frames = concatenate_frames([*(frame for message in messages for frame in decoder.add(message)), *decoder.flush()])
    assert frames.time_s - 1.8e9 == pytest.approx(np.arange(9) / 2, abs=1e-6)


def test_full_queue_drops_oldest_message(monkeypatch):
    monkeypatch.setattr(listener, "MAX_MESSAGES", 2)
    tally = Tally()
    queue = listener.ReceiveQueue(tally)
    for content in (b"a", b"b", b"c"):
        queue.put(content)
    assert (queue.get(0).content, tally.overflowed) == (b"b", 1)


def test_paced_file_replays_at_recorded_rate(tmp_path):
    (tmp_path / "links").write_text("time_s,1>2\n50,-50\n50.2,-50\n0,-50\n0.1,-50\n")
    start_time_s = time.monotonic()
    assert [frame.time_s[0] for frame in open_source(str(tmp_path / "links"), NODES, paced=True)] == [50, 50.2, 0, 0.1]
    assert time.monotonic() - start_time_s >= 0.29


def test_mqtt_source_decodes_all_formats_across_broker_restart(tmp_path, recwarn):
    rows = "\n".join(
        f"0.5,{sender},0{receiver},{get_expected_rssi_dbm(sender, receiver)}" for sender, receiver in PAIRS
    )
    invalid_messages = [b"\xff", "{", '{"receiver": 1}', '{"receiver": 1, "rssi_dbm": -5}', "0,1,2,60", "0,1,9,-50"]
    with Broker(tmp_path) as broker:
        broker.publish(build_json_reports(0)[0], retain=True)
        with collect_frames(broker.url) as collector:
            broker.wait_for_log("SUBACK")
            broker.publish(*build_json_reports(0), *invalid_messages, rows, *build_json_reports(0)[:1])
            collector.wait_for_frames(2)
            broker.kill()
            wait_for_warning(recwarn, "the broker has disconnected")
            broker.launch()
            wait_for_warning(recwarn, "the broker has reconnected")
            broker.publish(*build_json_reports(None, counter=1, simulated=True))
            collector.wait_for_frames(3)
            broker.publish(build_text_line(0), build_text_line(1))
            collector.wait_for_frames(5)
    assert [frame.simulated for frame in collector.batches] == [False, False, True, True, True]
    assert (collector.tally.unreadable, collector.tally.retained, collector.tally.repeated) == (6, 1, 3)
    assert "node '9' is unknown" in str(collector.tally)
    assert collector.frames.time_s == pytest.approx(time.time(), abs=60, rel=0)
    assert_rssi_matches_links(collector.frames)


def test_mqtt_source_authenticates_with_tls_and_password(tmp_path, monkeypatch):
    authority = trustme.CA()
    passwords, ca, key = (str(tmp_path / name) for name in ("passwords", "ca", "key"))
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key)
    subprocess.run([find_program("mosquitto_passwd"), "-c", "-b", passwords, "lab", "right"], check=True)
    with Broker(tmp_path, f"password_file {passwords}", f"certfile {key}", f"keyfile {key}") as broker:
        url = broker.url.replace("mqtt:", "mqtts:")
        with pytest.raises(UnavailableError, match="may need mqtts://"):
            next(open_source(broker.url, NODES))
        with pytest.raises(UnavailableError, match="certificate verify failed"):
            next(open_source(url, NODES))
        for name, value in {"CA_FILE": ca, "USERNAME": "lab", "PASSWORD": "hunter2"}.items():
            monkeypatch.setenv(f"RADIOSCAPE_MQTT_{name}", value)
        with pytest.raises(InputError, match="check RADIOSCAPE_MQTT_USERNAME") as error_info:
            next(open_source(url, NODES))
        assert "hunter2" not in str(error_info.value)
        monkeypatch.setenv("RADIOSCAPE_MQTT_PASSWORD", "right")
        with collect_frames(url) as collector:
            broker.wait_for_log("SUBACK")
            auth = {"username": "lab", "password": "right"}
            broker.publish(build_text_line(0), build_text_line(1), auth=auth, tls={"ca_certs": ca})
            collector.wait_for_frames(2)


@pytest.mark.parametrize("url", ["mqtt://lab:hunter2@{}/a", "mqtt://{}", "mqtt://{}/a#", "mqtt://{}/#/a", "ws://{}/a"])
def test_mqtt_source_rejects_invalid_url_without_leaking_password(tmp_path, url):
    with Broker(tmp_path) as broker, pytest.raises(InputError, match="MQTT") as error_info:
        next(open_source(url.format(f"127.0.0.1:{broker.port}"), NODES))
    assert "hunter2" not in str(error_info.value)
