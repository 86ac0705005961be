"""The client that runs models on a TorchServe server."""

import hashlib
import io
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import orjson
import urllib3
from numpy.typing import NDArray
from urllib3.exceptions import HTTPError, LocationParseError, NewConnectionError, ProtocolError, SSLError

from radioscape.errors import InputError, UnavailableError
from radioscape.spectrum.models import Model, load_bundled_model
from radioscape_services.classifier.torchserve.archive import ENDPOINT, MAX_REQUEST_BYTES
from radioscape_services.classifier.torchserve.handler import MALFORMED_STATUS, REQUEST_HEADER, UNKNOWN_MODEL_STATUS

_CONNECT_TIMEOUT_S = 5.0
_RESPONSE_TIMEOUT_S = 30.0
_CHECK_TIMEOUT_S = 5.0
_CONNECTION_POOL_SIZE = 64
_TOO_LARGE_STATUS = 413
_SERVER_ERROR_STATUS = 500
_OVERLOADED_STATUS = 503
_TOKEN_PATTERN = re.compile(r"[!-~]+")  # http.client rejects some other tokens with an error that would leak them


class _CrashError(UnavailableError):
    """TorchServe failed while processing a request, which may or may not have been the cause."""


class TorchServeBackend:
    """A connection pool to TorchServe. It and its remote models are thread-safe.

    A transient failure raises `UnavailableError`, and an invalid request raises `ValueError`. `key_file` is
    TorchServe's key_file.json. It is read if there is no `token`, and again after a rejection, as on a restart.
    """

    def __init__(self, url: str, token: str | None = None, key_file: Path | None = None) -> None:
        try:
            parsed_url = urllib3.util.parse_url(url)
        except LocationParseError:
            parsed_url = urllib3.util.Url()
        if (
            parsed_url.scheme not in ("http", "https")
            or not parsed_url.host
            or parsed_url.auth
            or parsed_url.query
            or parsed_url.fragment
        ):
            raise InputError("TorchServe's address must look like http://HOST:PORT")
        self._token = (token or "").strip()
        self._key_file = key_file
        if self._token and not _TOKEN_PATTERN.fullmatch(self._token):
            raise InputError("TorchServe's token may contain only printable ASCII, with no spaces")
        self._name = f"TorchServe at {parsed_url.url}"
        self._path = f"{(parsed_url.path or '').rstrip('/')}/predictions/{ENDPOINT}"
        self._pool = urllib3.connection_from_url(url, maxsize=_CONNECTION_POOL_SIZE, retries=False)

    def create_remote_model(self, model: Model) -> Model:
        """Return a copy of `model` that runs on the server. Nothing is sent until its first use."""
        return replace(model, session=_RemoteSession(self, model.content, _RESPONSE_TIMEOUT_S))

    def check_health(self) -> None:
        """Raise `UnavailableError` unless a prediction succeeds. /ping passes before the model has loaded."""
        self._probe(_CHECK_TIMEOUT_S)

    def _probe(self, timeout_s: float) -> None:
        try:
            _RemoteSession(self, load_bundled_model().content, timeout_s).request_logits(
                np.zeros((1, 4, 32, 16), np.float32)
            )
        except ValueError as error:
            raise UnavailableError(str(error)) from error

    def close(self) -> None:
        self._pool.close()

    def _predict(self, body: bytes, timeout_s: float) -> NDArray[np.float32] | None:
        """Return the logits, or None if the server does not have the model that `body` identifies."""
        if len(body) > MAX_REQUEST_BYTES:
            raise ValueError(
                f"a request to TorchServe may have at most {MAX_REQUEST_BYTES >> 20} MB, got {len(body)} B"
            )
        token = self._token or self._read_key_file()
        response = self._post(body, token, timeout_s)
        if _is_token_rejected(response) and self._key_file and (reloaded_token := self._read_key_file()) != token:
            token = reloaded_token
            response = self._post(body, token, timeout_s)
        if response.status == 200:
            try:
                return np.lib.format.read_array(io.BytesIO(response.data), allow_pickle=False)
            except ValueError:
                raise UnavailableError(f"{self._name} does not run Radioscape's handler") from None
        if response.status == UNKNOWN_MODEL_STATUS:
            return None
        if _is_token_rejected(response):
            reason = "refused the token, which is wrong or has expired" if token else "needs a token or its key file"
            raise UnavailableError(f"{self._name} {reason}")
        if response.status == _TOO_LARGE_STATUS:
            raise ValueError(f"{self._name} refused a request of {len(body)} bytes; raise its max_request_size")
        if response.status == MALFORMED_STATUS:
            raise ValueError(f"{self._name} refused the request: {_extract_error_message(response, token)}")
        error_type = _CrashError if _SERVER_ERROR_STATUS <= response.status != _OVERLOADED_STATUS else UnavailableError
        raise error_type(f"{self._name} answered {response.status}: {_extract_error_message(response, token)}")

    def _post(self, body: bytes, token: str, timeout_s: float) -> urllib3.BaseHTTPResponse:
        headers = {"Content-Type": "application/octet-stream"} | ({"Authorization": f"Bearer {token}"} if token else {})
        timeout = urllib3.Timeout(connect=_CONNECT_TIMEOUT_S, read=timeout_s)

        def send_request() -> urllib3.BaseHTTPResponse:
            return self._pool.urlopen("POST", self._path, body, headers, redirect=False, timeout=timeout)

        try:
            try:
                return send_request()
            except ProtocolError:  # the server may have just closed a pooled connection
                return send_request()
        except NewConnectionError as error:
            raise UnavailableError(f"{self._name} cannot be reached") from error
        except urllib3.exceptions.TimeoutError as error:
            raise UnavailableError(f"{self._name} did not answer in time") from error
        except SSLError as error:
            raise UnavailableError(f"{self._name} failed in TLS: {error}") from error
        except HTTPError as error:
            raise UnavailableError(f"{self._name} aborted the connection") from error

    def _read_key_file(self) -> str:
        if self._key_file is None:
            return ""
        try:
            token: str = orjson.loads(self._key_file.read_bytes())["inference"]["key"]
            if not _TOKEN_PATTERN.fullmatch(token):
                raise ValueError
        except OSError as error:  # TorchServe writes it as it starts
            raise UnavailableError(f"{self._key_file}: cannot read TorchServe's key file: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise UnavailableError(f"{self._key_file}: the file has no TorchServe inference key") from None
        self._token = token
        return token


class _RemoteSession:
    """Implements the `run` method of an ONNX Runtime session with requests to TorchServe."""

    def __init__(self, backend: TorchServeBackend, content: bytes, timeout_s: float) -> None:
        self._backend = backend
        self._content = content
        self._timeout_s = timeout_s
        self._digest = hashlib.sha256(content).digest()
        self._upload_lock = threading.Lock()

    def run(self, _outputs: None, inputs: Mapping[str, NDArray[np.float32]]) -> list[NDArray[np.float32]]:
        """Return the logits. A request that crashes twice while a probe succeeds raises ValueError, to end retries."""
        try:
            return [self.request_logits(inputs["features"])]
        except _CrashError:
            self._backend._probe(self._timeout_s)
        try:
            return [self.request_logits(inputs["features"])]
        except _CrashError as error:
            raise ValueError(f"{error}, though it answers other requests") from None

    def request_logits(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        if features.ndim != 4 or features.dtype != np.float32:
            raise ValueError("features must be float32, of shape (images, planes, rows, columns)")
        body = REQUEST_HEADER.pack(self._digest, *features.shape) + features.astype("<f4", copy=False).tobytes()
        logits = self._backend._predict(body, self._timeout_s)
        return self._upload_and_predict(body) if logits is None else logits

    def _upload_and_predict(self, body: bytes) -> NDArray[np.float32]:
        """Send the model file with the features, so that any worker can respond. One thread uploads at a time."""
        if not self._upload_lock.acquire(timeout=self._timeout_s):
            raise UnavailableError(f"TorchServe did not accept the model within {self._timeout_s:g} s")
        try:
            for content in (b"", self._content):  # another thread may have sent it meanwhile
                if (logits := self._backend._predict(body + content, self._timeout_s)) is not None:
                    return logits
        finally:
            self._upload_lock.release()
        raise UnavailableError("TorchServe did not accept the model")


def _is_token_rejected(response: urllib3.BaseHTTPResponse) -> bool:
    return response.status == 401 or (response.status == 400 and b"InvalidKeyException" in response.data)


def _extract_error_message(response: urllib3.BaseHTTPResponse, token: str) -> str:
    """Return the response's error as one short line. `token` is redacted, since a proxy's error page may quote it."""
    try:
        text = str(orjson.loads(response.data)["message"])
    except (ValueError, KeyError, TypeError):
        text = response.data.decode(errors="replace")
    return " ".join((text.replace(token, "***") if token else text).split())[:200]
