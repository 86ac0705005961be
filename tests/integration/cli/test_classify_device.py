import pytest
from click.testing import CliRunner

from radioscape.errors import InputError
from radioscape.spectrum import backend
from radioscape.spectrum.simulator.band import Band, write_simulation
from radioscape_cli.spectrum.classify import classify_command


@pytest.fixture
def recording_path(tmp_path):
    return str(write_simulation(tmp_path / "band", Band(("zigbee",), 2e-3, 8e6, 2425e6)))


def test_device_auto_reports_selection_on_stderr(recording_path):
    automatic, explicit = (
        CliRunner().invoke(classify_command, [recording_path, "--json", "--device", name]) for name in ("auto", "cpu")
    )
    assert automatic.stderr.endswith(": classified on cpu\n")
    assert (explicit.exit_code, explicit.stderr, explicit.stdout) == (0, "", automatic.stdout)


def test_unusable_gpu_is_one_error_with_reason(recording_path, monkeypatch):
    backend._load_cuda_backend.cache_clear()
    monkeypatch.setattr(backend, "get_driver_error", lambda: "no driver")
    monkeypatch.setenv("RADIOSCAPE_DEVICE", "cuda")
    with pytest.raises(InputError, match="device cuda is not usable: no driver"):
        CliRunner().invoke(classify_command, [recording_path, recording_path], catch_exceptions=False)


def test_device_is_rejected_with_server(recording_path):
    result = CliRunner().invoke(classify_command, [recording_path, "--device", "cpu", "--server", "127.0.0.1:1"])
    assert result.exit_code == 2
    assert "--device cannot be used with --server" in result.stderr
