"""A TorchServe process on loopback, started from the output of `radioscape models export`."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from radioscape.errors import UnavailableError
from radioscape.spectrum.models import load_bundled_model
from radioscape_services.classifier.torchserve.archive import START_COMMAND, export_archive
from radioscape_services.classifier.torchserve.backend import TorchServeBackend

START_TIMEOUT_S = 120


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def start_torchserve(**settings):
    """Yield (url, key_file) once TorchServe serves predictions. `settings` are passed to `export_archive`."""
    # Not under pytest's temporary directory: the workers' Unix sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ts") as directory_name:
        directory = Path(directory_name)
        ports = find_free_ports(4)
        export_archive(load_bundled_model(), directory, **settings)
        config_path = directory / "config.properties"
        config_text = config_path.read_text()
        for default_port, port in zip((":8080", ":8081", "=7070", "=7071"), ports, strict=True):
            config_text = config_text.replace(f"{default_port}\n", f"{default_port[0]}{port}\n")
        config_path.write_text(config_text)
        url = f"http://127.0.0.1:{ports[0]}"
        key_file = directory / "key_file.json"
        log_path = directory / "output.log"
        # Its PID file and sockets have fixed names in the temporary directory, and TS_* overrides the settings.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("TS_")}
        with log_path.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "ts.model_server", *START_COMMAND.split()[1:]],
                cwd=directory,
                env=environment | {"TEMP": directory_name, "TMPDIR": directory_name},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            _wait_until_ready(process, url, key_file, log_path)
            yield url, key_file
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the launcher, Java and the workers
            process.wait()


def _wait_until_ready(process, url, key_file, log_path):
    deadline_s = time.monotonic() + START_TIMEOUT_S
    with closing(TorchServeBackend(url, key_file=key_file)) as backend:
        while True:
            try:
                return backend.check_health()
            except UnavailableError as error:
                if process.poll() is not None or time.monotonic() > deadline_s:
                    raise RuntimeError(f"TorchServe did not start:\n{log_path.read_text()[-4000:]}") from error
                time.sleep(0.1)
