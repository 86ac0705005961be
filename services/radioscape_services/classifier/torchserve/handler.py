"""The TorchServe handler. It is copied into the archive, and imports Radioscape only to use a GPU.

A request is `REQUEST_HEADER`, the features as little-endian float32, and the model file if the handler requested it.
The response is the logits in NumPy's .npy format.
"""

import hashlib
import io
import logging
import math
import os
import struct
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

REQUEST_HEADER = struct.Struct("<32s4I")  # the model file's SHA-256, and the features' shape
# HTTP status codes that TorchServe itself does not use.
UNKNOWN_MODEL_STATUS = 424
MALFORMED_STATUS = 422
BATCH_HEADER = "radioscape-batch-size"
MAX_CACHED_MODELS = 16
MAX_CACHED_BYTES = 256 * 2**20
_Request = tuple[Any, Any, np.ndarray]  # ONNX Runtime session, Radioscape model (None on the CPU), features


class Handler:
    """Runs models by SHA-256 from an LRU cache. TorchServe creates one per worker process, used by one thread."""

    def __init__(self) -> None:
        self._models: OrderedDict[bytes, tuple[Any, Any, int]] = OrderedDict()  # session, model, file size; LRU first
        self._gpu_backend: Any = None

    def initialize(self, context: Any) -> None:
        if os.environ.get("RADIOSCAPE_DEVICE", "").lower() not in ("", "cpu"):
            from radioscape.spectrum.backend import CpuBackend, select_backend

            backend = select_backend()
            logging.getLogger(__name__).warning("device selected: %s", backend.description)  # INFO is not logged
            self._gpu_backend = None if isinstance(backend, CpuBackend) else backend
        path = Path(context.system_properties["model_dir"], context.manifest["model"]["serializedFile"])
        content = path.read_bytes()
        self._load_model(hashlib.sha256(content).digest(), content)

    def handle(self, batch: list[dict[str, Any]], context: Any) -> list[bytes]:
        """Return one response per item. On the CPU each runs alone, so batching cannot change it; a GPU stacks them."""
        requests: dict[int, _Request] = {}
        responses: dict[int, tuple[int, bytes]] = {}
        for index, item in enumerate(batch):
            try:
                if request := self._parse_request(item.get("body")):
                    requests[index] = request
                else:
                    responses[index] = UNKNOWN_MODEL_STATUS, b"send the model file after the features"
            except Exception as error:  # an uncaught exception would fail the whole batch
                responses[index] = MALFORMED_STATUS, str(error).encode(errors="replace")
        gpu_logits = self._run_on_gpu(requests) if self._gpu_backend else {}
        for index, (session, _, features) in requests.items():
            try:
                logits = gpu_logits[index] if index in gpu_logits else session.run(None, {"features": features})[0]
                buffer = io.BytesIO()
                np.save(buffer, logits, allow_pickle=False)
                responses[index] = 200, buffer.getvalue()
            except Exception as error:
                responses[index] = MALFORMED_STATUS, str(error).encode(errors="replace")
        for index, (status, _) in responses.items():
            context.set_response_status(status, idx=index)
            context.set_response_header(index, BATCH_HEADER, str(len(batch)))
        return [responses[index][1] for index in range(len(batch))]

    def _run_on_gpu(self, requests: dict[int, _Request]) -> dict[int, np.ndarray]:
        """Return logits by request index. The requests of a group that fails are omitted, and so run on the CPU."""
        groups: dict[tuple[Any, tuple[int, ...]], list[int]] = defaultdict(list)
        for index, (_, model, features) in requests.items():
            groups[model, features.shape].append(index)
        results: dict[int, np.ndarray] = {}
        for (model, _), indices in groups.items():
            windows = [window for index in indices for window in requests[index][2]]
            try:
                logits = np.stack(self._gpu_backend.run_network(model, windows))
            except Exception as error:
                logging.getLogger(__name__).warning("GPU batch failed and is repeated on the CPU: %s", error)
            else:
                results.update(zip(indices, np.split(logits, len(indices)), strict=True))
        return results

    def _parse_request(self, body: object) -> _Request | None:
        """Return None if the model is neither cached nor included in `body`."""
        if not isinstance(body, bytes | bytearray) or len(body) < REQUEST_HEADER.size:
            raise ValueError("the body is not a Radioscape request")
        digest, *shape = REQUEST_HEADER.unpack_from(body)
        feature_count = math.prod(shape)
        features_end = REQUEST_HEADER.size + 4 * feature_count
        if not feature_count or len(body) < features_end:
            raise ValueError(f"the body does not contain features of shape {tuple(shape)}")
        if digest not in self._models:
            if len(body) == features_end:
                return None
            self._load_model(digest, bytes(memoryview(body)[features_end:]))
        self._models.move_to_end(digest)
        session, model, _ = self._models[digest]
        return session, model, np.frombuffer(body, "<f4", feature_count, REQUEST_HEADER.size).reshape(shape)

    def _load_model(self, digest: bytes, content: bytes) -> None:
        if hashlib.sha256(content).digest() != digest:
            raise ValueError("the model file does not match the SHA-256 in the request header")
        if self._gpu_backend:
            from radioscape.spectrum.models import parse_model

            model = parse_model(content)
            self._models[digest] = model.session, model, len(content)
        else:
            self._models[digest] = _open_session(content), None, len(content)
        while (
            len(self._models) > MAX_CACHED_MODELS or sum(size for *_, size in self._models.values()) > MAX_CACHED_BYTES
        ):
            self._models.popitem(last=False)


def _open_session(content: bytes) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
