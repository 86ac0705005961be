import os
import signal

import pytest
from hypothesis import settings

# A shell starts background jobs with SIGINT ignored. Commands would inherit that, and tests stop them with SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["RADIOSCAPE_DEVICE"] = "cpu"  # so that results do not depend on the presence of a GPU
if os.environ.setdefault("RADIOSCAPE_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which PyTorch may trigger


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Set RADIOSCAPE_HOME to a temporary directory, to isolate tests from the developer's installed models."""
    monkeypatch.setenv("RADIOSCAPE_HOME", str(tmp_path_factory.mktemp("home")))
