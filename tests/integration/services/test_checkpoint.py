"""A damaged checkpoint must raise InputError, so that its site restarts instead of failing indefinitely."""

from unittest.mock import Mock

import pytest

from radioscape._core import archive
from radioscape.errors import InputError
from radioscape.v1.tracking_pb2 import TrackedSite
from radioscape_services.tracker.state import SiteState


@pytest.mark.parametrize("overrides", [{"setup": "ff"}, {"session": "one"}, {"session": 2**70}])
def test_damaged_checkpoint_is_rejected(overrides):
    with archive.unpack_archive(SiteState("room", None).to_bytes(), "checkpoint", 1, "room") as (metadata, arrays):
        data = archive.pack_archive(
            "checkpoint",
            1,
            metadata | {"setup": TrackedSite(trackers=[{"sha256": "a"}]).SerializeToString().hex()} | overrides,
            arrays,
        )
    with pytest.raises(InputError, match="damaged"):
        SiteState.from_bytes(data, "room", Mock())
