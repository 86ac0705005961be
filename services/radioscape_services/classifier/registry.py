"""The model registry: uploaded models and the active version in each band, shared by all replicas through Redis."""

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import grpc
import numpy as np
import orjson
import redis
from prometheus_client import Gauge

from radioscape.errors import InputError, UnavailableError
from radioscape.spectrum.detection.features import compute_feature_shape
from radioscape.spectrum.models import Model, RangeHz, choose_models, load_bundled_model, parse_model
from radioscape.v1 import classifier_pb2 as api
from radioscape_services.runtime.interceptors import StatusError, build_precondition_error
from radioscape_services.runtime.store import Redis, update_idempotently

BUNDLED_VERSION = "ism"
CATALOG_KEY = "{radioscape:models}"
FILES_KEY = "{radioscape:models}:files"
_CATALOG_TTL_S = 0.25
MAX_MODELS = 64
MAX_TOTAL_BYTES = 256 * 2**20
MAX_BANDS = 32
_MAX_ROLLBACK_DEPTH = 20
_DEFAULT_BAND_KEY = ""

ACTIVE_MODELS = Gauge("radioscape_model_active", "1 for each model that this replica has active.", ["version"])


@dataclass
class ModelCatalog:
    """Model metadata and activation history. It is stored as JSON, with the field names as keys."""

    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # by version, oldest first
    history: dict[str, list[str]] = field(default_factory=dict)  # the versions activated in each band, latest last

    def get_activations(self) -> list[tuple[RangeHz | None, str]]:
        """Return each band with its active version, narrowest first, and finally None with the default version."""
        bands = sorted(
            ((_parse_band_key(key), versions[-1]) for key, versions in self.history.items() if key),
            key=_get_bandwidth_hz,
        )
        return [*bands, (None, self.history.get(_DEFAULT_BAND_KEY, [BUNDLED_VERSION])[-1])]

    def get_active_version(self, center_hz: float | None) -> str:
        return next(
            version
            for band, version in self.get_activations()
            if band is None or (center_hz is not None and band[0] <= center_hz <= band[1])
        )

    def resolve_version(self, name: str) -> str:
        """Return the version that `name` identifies. A model name without a version selects its newest version."""
        for version in (*reversed(self.models), BUNDLED_VERSION):
            if name in (version, version.partition("@")[0]):
                return version
        raise StatusError(
            grpc.StatusCode.NOT_FOUND, f"the server has no model {name[:80]!r}; upload it with models add --server"
        )


class ModelRegistry:
    """Stores and loads models. `bind_backend` attaches a loaded model to the back end that runs it."""

    def __init__(self, store: Redis, bind_backend: Callable[[Model], Model]) -> None:
        self._store = store
        self._bind_backend = bind_backend
        self._cached_catalog: tuple[float, ModelCatalog | None] = (-math.inf, None)
        self._active_versions: set[str] = set()
        self.get_model = lru_cache(MAX_BANDS + 4)(self._load_model)

    def get_catalog(self) -> ModelCatalog:
        """Return the catalog, cached for `_CATALOG_TTL_S`. While Redis is unavailable, return the last one read."""
        read_time_s, catalog = self._cached_catalog
        if catalog is None:
            return self.read_catalog()
        if time.monotonic() - read_time_s > _CATALOG_TTL_S:
            self._cached_catalog = time.monotonic(), catalog
            with suppress(redis.ConnectionError, redis.TimeoutError):
                return self.read_catalog()
        return catalog

    def read_catalog(self) -> ModelCatalog:
        catalog = _parse_catalog(self._store.get(CATALOG_KEY))
        self._cached_catalog = time.monotonic(), catalog
        return catalog

    def load_active_models(self) -> None:
        """Preload the active models, and update the `ACTIVE_MODELS` metric."""
        active_versions = {version for _, version in self.get_catalog().get_activations()}
        for version in active_versions:
            self.get_model(version)
            ACTIVE_MODELS.labels(version).set(1)
        for version in self._active_versions - active_versions:
            ACTIVE_MODELS.remove(version)
        self._active_versions = active_versions

    def describe_models(self, catalog: ModelCatalog) -> list[api.Model]:
        descriptions = {BUNDLED_VERSION: _describe_model(load_bundled_model())} | catalog.models
        return [api.Model(version=version, **fields) for version, fields in descriptions.items()]

    def upload(self, content: bytes) -> api.Model:
        model = parse_model(content)
        if model.card.name == BUNDLED_VERSION:
            raise InputError(f"{BUNDLED_VERSION} is the bundled model's name; train the model with another --name")
        version = f"{model.card.name}@{hashlib.sha256(content).hexdigest()[:12]}"

        def add_model(catalog: ModelCatalog, transaction: Redis) -> None:
            catalog.models.pop(version, None)
            catalog.models[version] = _describe_model(model)
            size_bytes = sum(fields["size_bytes"] for fields in catalog.models.values())
            if len(catalog.models) > MAX_MODELS or size_bytes > MAX_TOTAL_BYTES:
                raise build_precondition_error(
                    f"the server stores at most {MAX_MODELS} models and {MAX_TOTAL_BYTES >> 20} MB; delete some first"
                )
            transaction.hset(FILES_KEY, version, content)

        self._update_catalog("", add_model)
        return api.Model(version=version, **_describe_model(model))

    def activate(self, name: str, band_hz: RangeHz | None, request_id: str) -> ModelCatalog:
        version = self.read_catalog().resolve_version(name)
        _check_usable(self.get_model(version), band_hz)

        def push_version(catalog: ModelCatalog, _: Redis) -> None:
            versions = catalog.history.setdefault(_format_band_key(band_hz), [])
            if versions[-1:] != [catalog.resolve_version(version)]:
                versions[:] = [*versions[-_MAX_ROLLBACK_DEPTH:], version]
            if len(catalog.history) > MAX_BANDS:
                raise build_precondition_error(f"models can be active in at most {MAX_BANDS} bands")

        return self._update_catalog(request_id, push_version)

    def roll_back(self, band_hz: RangeHz | None, request_id: str) -> ModelCatalog:
        def pop_version(catalog: ModelCatalog, _: Redis) -> None:
            if not (versions := catalog.history.get(_format_band_key(band_hz))):
                raise build_precondition_error("no model has been activated in exactly that band")
            versions.pop()

        return self._update_catalog(request_id, pop_version)

    def delete(self, version: str, request_id: str) -> None:
        def remove_model(catalog: ModelCatalog, transaction: Redis) -> None:
            if version not in catalog.models:
                raise StatusError(grpc.StatusCode.NOT_FOUND, f"no uploaded model has the version {version[:80]!r}")
            if any(version == active_version for _, active_version in catalog.get_activations()):
                raise build_precondition_error(f"{version} is active; roll it back or activate another first")
            del catalog.models[version]
            for versions in catalog.history.values():
                versions[:] = [previous_version for previous_version in versions if previous_version != version]
            transaction.hdel(FILES_KEY, version)

        self._update_catalog(request_id, remove_model)

    def _update_catalog(self, request_id: str, apply_update: Callable[[ModelCatalog, Redis], None]) -> ModelCatalog:
        def write_catalog(stored_catalog: bytes | None, transaction: Redis) -> bytes:
            catalog = _parse_catalog(stored_catalog)
            apply_update(catalog, transaction)
            catalog.history = {key: versions for key, versions in catalog.history.items() if versions}
            transaction.set(CATALOG_KEY, orjson.dumps(catalog))
            return b""

        update_idempotently(self._store, CATALOG_KEY, request_id, write_catalog)
        return self.read_catalog()

    def _load_model(self, version: str) -> Model:
        if version == BUNDLED_VERSION:
            return self._bind_backend(load_bundled_model())
        if (content := self._store.hget(FILES_KEY, version)) is None:
            raise UnavailableError(f"the model {version} has just been deleted")
        return self._bind_backend(parse_model(content, version))


def _check_usable(model: Model, band_hz: RangeHz | None) -> None:
    card = model.card
    if (
        card.transform != "stft"
        or model.compute_logits(np.zeros(compute_feature_shape(32, 64), np.float32))[0].size == 1
    ):
        raise build_precondition_error(
            f"{card.name} cannot be activated: streams need a model that detects bursts in STFT spectrograms"
        )
    if not choose_models([model], band_hz):
        raise build_precondition_error(f"{card.name} has no class in that band")


def _describe_model(model: Model) -> dict[str, Any]:
    return {
        "classes": model.card.classes,
        "trained_on": model.card.trained_on[:500],
        "size_bytes": len(model.content),
    }


def _parse_catalog(stored_catalog: bytes | None) -> ModelCatalog:
    fields = orjson.loads(stored_catalog or "{}")
    return ModelCatalog(fields.get("models", {}), fields.get("history", {}))


def _format_band_key(band_hz: RangeHz | None) -> str:
    return _DEFAULT_BAND_KEY if band_hz is None else f"{band_hz[0]:.0f} {band_hz[1]:.0f}"


def _parse_band_key(key: str) -> RangeHz:
    low_hz, high_hz = map(float, key.split())
    return low_hz, high_hz


def _get_bandwidth_hz(activation: tuple[RangeHz, str]) -> float:
    return activation[0][1] - activation[0][0]
