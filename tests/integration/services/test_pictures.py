"""Tests that live spectrograms are published only while they have a subscriber."""

import threading
from itertools import count, takewhile

from radioscape.spectrum.recording import Block, Recording
from tools.testing.processes import wait_until
from tools.testing.streams import (
    CENTER_HZ,
    RATE_HZ,
    BackgroundCall,
    build_busy_recording,
    collect_sightings,
    simulate_iq_samples,
)


def test_spectrograms_are_published_across_processes_only_with_subscriber(platform):
    ingest = platform.serve("ingest")
    classifier = platform.serve("classifier")
    sender = platform.client(ingest)
    subscriber = platform.client(classifier)
    store = platform.redis.client
    collect_sightings(subscriber, "roof", sender.stream(build_busy_recording(), "roof"))
    assert "cmdstat_publish" not in store.info("commandstats")

    stop_event = threading.Event()
    iq_samples = simulate_iq_samples()
    blocks = (
        Block(iq_samples, start_sample, CENTER_HZ)
        for start_sample in takewhile(lambda _: not stop_event.is_set(), count(0, len(iq_samples)))
    )
    stream_call = BackgroundCall(sender.stream, Recording("radio", RATE_HZ, None, lambda: blocks), "roof", paced=True)
    picture = next(subscriber.watch_pictures("roof"))
    stop_event.set()
    stream_call.result()
    assert picture.low_hz < CENTER_HZ < picture.high_hz
    end_sample = picture.start_sample + len(picture.levels) // picture.width * picture.line_samples
    assert 0 <= end_sample - picture.stretch.end_sample < picture.line_samples

    subscriber.close()
    wait_until(lambda: not store.pubsub_channels())
