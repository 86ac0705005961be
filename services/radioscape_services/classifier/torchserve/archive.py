"""Export of a TorchServe working directory: a model archive and secure default settings."""

import zipfile
from pathlib import Path

import orjson

from radioscape._core.filesystem import replace_atomically
from radioscape.spectrum.models import MAX_MODEL_BYTES, Model

ENDPOINT = "radioscape"  # one endpoint serves all models
MAX_REQUEST_BYTES = MAX_MODEL_BYTES + 32 * 2**20  # a model file is sent together with a window's features
START_COMMAND = "torchserve --start --foreground --no-config-snapshots --ts-config config.properties"

_CONFIG = f"""\
# Run in this directory: {START_COMMAND}
model_store=.
load_models={ENDPOINT}.mar

inference_address=http://127.0.0.1:8080
management_address=http://127.0.0.1:8081
grpc_inference_address=127.0.0.1
grpc_inference_port=7070
grpc_management_address=127.0.0.1
grpc_management_port=7071

# Keys last until TorchServe restarts. By default they expire in an hour, and renewing one locks out other replicas.
disable_token_authorization=false
token_expiration_min={100 * 365 * 24 * 60}
# Registering an archive runs its code.
enable_model_api=false
allowed_urls=none

max_request_size={MAX_REQUEST_BYTES}
max_response_size={MAX_REQUEST_BYTES}
decode_input_request=false
number_of_gpu=0
enable_metrics_api=false
disable_system_metrics=true
vmargs=-Xms32m -Xmx768m -XX:+UseSerialGC -XX:+ExitOnOutOfMemoryError -Dlog4j.configurationFile=log4j2.xml
"""

# By default each request writes a dozen lines to several files.
_LOGGING_CONFIG = """\
<Configuration>
  <Appenders>
    <Console name="console" target="SYSTEM_ERR"><PatternLayout pattern="%d{ISO8601} %p %c{1} %m%n"/></Console>
  </Appenders>
  <Loggers>
    <Root level="warn"><AppenderRef ref="console"/></Root>
  </Loggers>
</Configuration>
"""


def export_archive(
    model: Model, output_directory: Path, *, worker_count: int = 1, batch_size: int = 8, batch_delay_ms: int = 2
) -> Path:
    """Write the archive to `output_directory` and return its path. Existing settings files are not overwritten."""
    manifest = {
        "runtime": "python",
        "archiverVersion": "0.12.0",  # the archive format; TorchServe warns without this key and the next
        "createdOn": "01/01/1980 00:00:00",
        "model": {
            "modelName": ENDPOINT,
            "modelVersion": "1.0",
            "serializedFile": "model.onnx",
            "handler": "handler.py",
            "configFile": "model-config.yaml",
        },
    }
    settings = {
        "minWorkers": worker_count,
        "maxWorkers": worker_count,
        "batchSize": batch_size,
        "maxBatchDelay": batch_delay_ms,
    }
    members = {
        "MAR-INF/MANIFEST.json": orjson.dumps(manifest),
        "model-config.yaml": "".join(f"{key}: {value}\n" for key, value in settings.items()).encode(),
        "handler.py": Path(__file__).with_name("handler.py").read_bytes(),
        "model.onnx": model.content,
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    path = output_directory / f"{ENDPOINT}.mar"
    with replace_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # no timestamp, for reproducibility
    for name, text in (("config.properties", _CONFIG), ("log4j2.xml", _LOGGING_CONFIG)):
        if not (output_directory / name).exists():
            with replace_atomically(output_directory / name) as temporary_path:
                temporary_path.write_text(text)
    return path
