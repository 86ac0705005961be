"""Endpoints of the Radio map page: site summaries, survey uploads, heat maps and each device's latest fix."""

import math
import os
import re
import threading
import time
import warnings
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from flask import Blueprint, abort, request
from werkzeug.exceptions import ServiceUnavailable

from radioscape.errors import InputError, InputWarning
from radioscape.radiomap.grid import (
    Coverage,
    MapGrid,
    build_grid,
    compute_color_range,
    compute_coverage,
    mask_undetected_rssi,
    select_zones,
)
from radioscape.radiomap.maps import RadioMap
from radioscape.radiomap.reading import read_survey
from radioscape.radiomap.suggestions import suggest_positions
from radioscape.radiomap.survey import Survey
from radioscape.v1.mapper_pb2 import MapperServiceWatchResponse
from radioscape.v1.radiomap_pb2 import BUILD_STATE_RUNNING, Fix, Site
from radioscape_services.console.platform import SubscriptionPool, get_client, message_to_dict, save_uploads

_MAX_DEVICES = 200
_FIX_TTL_S = 600
_REORDER_WINDOW_S = 2  # a fix older than the stored one is ignored for this long after the stored one arrived

_MAX_WARNINGS = 20
_CONTROL_LABELS = {  # by command-line option
    "--rssi-format": "Positive values",
    "--missing": "Not heard value",
    "--decimal": "Decimal separator",
    "--time-format": "Time format",
    "--sheet": "Sheet",
}
_OPTION_MENTION = re.compile(rf"(?<= )(give |or )?({'|'.join(_CONTROL_LABELS)})\b")

_GRID_CELL_COUNT = 20_000
_SUGGESTION_COUNT = 5
_MAX_SURVEY_MARKERS = 5000
_MAX_CACHED_MAPS = 4
_MAX_CACHED_BYTES = 64e6
_MAX_CACHED_ZONES = 16
_RENDER_LOCK_TIMEOUT_S = 5

# Byte values of a heat map's cells; maps-plot.js decodes them.
_CELL_OUTSIDE = 0
_CELL_UNDETECTED = 1
_CELL_MIN = 2
_CELL_MAX = 255

blueprint = Blueprint("maps", __name__)
_survey_read_lock = threading.Lock()  # warning capture is process-wide; serial reads also bound memory use
_render_lock = threading.Lock()
_renderer_cache: dict[str, "MapRenderer"] = {}  # by SHA-256, least recently used first


@dataclass
class _DeviceFixes:
    """The latest fix of each device of one site."""

    latest: dict[str, tuple[Fix, float]] = field(default_factory=dict)  # with the arrival time, oldest first
    error_message: str = ""
    simulated: bool = False

    def update(self, response: MapperServiceWatchResponse) -> None:
        now_s = time.monotonic()
        for batch in response.batches:
            self.error_message = batch.problem
            self.simulated |= batch.simulated
            for fix in batch.fixes:
                previous, received_s = self.latest.get(fix.device, (fix, now_s))
                if fix.time_s < previous.time_s and now_s - received_s < _REORDER_WINDOW_S:
                    continue
                self.latest.pop(fix.device, None)
                # Copy the fix: a reference would retain the entire response in memory.
                self.latest[fix.device] = Fix.FromString(fix.SerializeToString()), now_s
                if len(self.latest) > _MAX_DEVICES:
                    del self.latest[next(iter(self.latest))]


_subscriptions = SubscriptionPool(
    _DeviceFixes, lambda client, site: client.maps.watch([site], check_names=False), _DeviceFixes.update
)


@blueprint.get("/sites")
def list_sites() -> dict[str, Any]:
    return {"sites": [_summarize_site(site) for site in get_client().maps.sites()]}


@blueprint.get("/layout")
def get_layout() -> dict[str, Any]:
    with open_renderer(request.args["site"], request.args.get("version", type=int)) as renderer:
        return renderer.layout


@blueprint.get("/heat")
def get_heat_map() -> dict[str, Any]:
    query = request.args
    with open_renderer(query["site"], query.get("version", type=int)) as renderer:
        return renderer.render_heat_map(query.get("zone", 0, int), query["view"], query.get("transmitter", ""))


@blueprint.get("/fixes")
def get_latest_fixes() -> dict[str, Any]:
    with _subscriptions.lock_state(request.args["site"]) as devices:
        now_s = time.monotonic()
        fixes_with_age = [(fix, now_s - received_s) for _, (fix, received_s) in sorted(devices.latest.items())]
        fixes = [
            message_to_dict(fix) | {"age_s": round(age_s, 1)} for fix, age_s in fixes_with_age if age_s < _FIX_TTL_S
        ]
        return {"fixes": fixes, "problem": devices.error_message, "simulated": devices.simulated}


def _summarize_site(site: Site) -> dict[str, Any]:
    return {
        "name": site.name,
        "map": next((message_to_dict(map_version) for map_version in site.maps if map_version.active), None),
        "build": message_to_dict(site.builds[-1]) if site.builds else None,
        "sensors": [message_to_dict(sensor) for sensor in site.sensors],
    }


@blueprint.post("/survey")
def submit_survey() -> dict[str, Any]:
    """Store the uploaded survey and queue a build.

    If the site already has a survey and the form's `existing` is neither "replace" nor "append", store nothing and
    return the size of that survey.
    """
    if not get_client().status().may_write:  # checked first, because parsing a survey costs time and memory
        abort(403, "storing a survey needs the write role")
    maps = get_client().maps
    with save_uploads() as paths:
        site = request.form["site"]
        existing_survey_action = request.form.get("existing")
        if not site:
            raise InputError("name the site")
        if existing_survey_action not in ("replace", "append"):
            with suppress(InputError):  # the site is new
                (record,) = maps.sites(site)
                queued_surveys = [build.survey for build in record.builds if build.state <= BUILD_STATE_RUNNING]
                previous = max([record.survey, *queued_surveys], key=lambda summary: summary.scan_count)
                if previous.scan_count:
                    return {"existing": {"scan_count": previous.scan_count, "part_count": previous.part_count}}
        missing_dbm = _parse_missing_dbm(request.form.get("missing_dbm", ""))
        survey, warning_messages = _read_uploaded_survey(paths, existing_survey_action == "append", missing_dbm)
    stored_survey = maps.submit_survey(
        site, survey, replace=existing_survey_action == "replace", missing_dbm=missing_dbm
    ).survey
    return {"read_count": len(survey), "scan_count": stored_survey.scan_count, "notices": warning_messages}


def _parse_missing_dbm(text: str) -> float | None:
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    if text:
        raise InputError(f'"Not heard value" must be a number, got {text[:40]!r}')
    return None


def _replace_option_names(message: str) -> str:
    """Rewrite the command-line options in a reader's `message` as the labels of the form's controls."""

    def format_control(match: re.Match[str]) -> str:
        label = _CONTROL_LABELS[match[2]]
        return {"give ": f'set "{label}" to', "or ": "or"}.get(match[1], f'"{label}"')

    return _OPTION_MENTION.sub(format_control, message)


def _read_uploaded_survey(paths: list[Path], is_addition: bool, missing_dbm: float | None) -> tuple[Survey, list[str]]:
    """Return the survey in `paths`, parsed with the form's options, and the reader's warnings."""
    warning_messages: list[str] = []
    reader_thread_id = threading.get_ident()
    with _survey_read_lock, warnings.catch_warnings(action="always", category=InputWarning):
        show_warning = warnings.showwarning

        def capture_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            if threading.get_ident() != reader_thread_id or not isinstance(message, InputWarning):
                show_warning(message, *args, **kwargs)
            elif len(warning_messages) < _MAX_WARNINGS:
                warning_messages.append(_replace_option_names(str(message)).replace(f"{paths[0].parent}{os.sep}", ""))

        warnings.showwarning = capture_warning
        try:
            survey = read_survey(
                *paths,
                is_addition=is_addition,
                missing_dbm=missing_dbm,
                rssi_format=request.form.get("rssi_format", "dbm"),
                sheet=request.form.get("sheet") or None,
                decimal=request.form.get("decimal") or None,
                time_format=request.form.get("time_format") or None,
            )
        except InputError as error:
            raise InputError(_replace_option_names(str(error))) from None
        return survey, warning_messages


class MapRenderer:
    """Converts a radio map's zones and heat maps to the JSON that the browser draws."""

    def __init__(self, radio_map: RadioMap, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._map = radio_map
        self._survey = radio_map.survey
        self._zones = select_zones(self._survey)
        self._predict = partial(radio_map.predict, detected_only=True)
        self._get_grid = lru_cache(_MAX_CACHED_ZONES)(self._build_grid)
        self._get_coverage = lru_cache(_MAX_CACHED_ZONES)(self._compute_coverage)

    @cached_property
    def layout(self) -> dict[str, Any]:
        """The drawable zones and suggested survey positions. A map without coordinates has no drawable zones."""
        zones = [self._map.zones[zone].to_dict() | {"index": zone} for zone in self._zones]
        suggestions = []
        if self._map.field:
            points = suggest_positions(self._map, _SUGGESTION_COUNT)
            positions = zip(points.zone.tolist(), points.xy_m.round(2).tolist(), strict=True)
            suggestions = [{"zone": zone, "xy_m": xy_m} for zone, xy_m in positions]
        return {"zones": zones, "suggestions": suggestions, "zone_count": len(self._map.zones)}

    def render_heat_map(self, zone: int, view: str, transmitter: str) -> dict[str, Any]:
        """Return the heat map of `zone`. An empty or undetected `transmitter` selects the most often detected one."""
        if zone not in self._zones or view not in ("strongest", "uncertainty", "level"):
            raise InputError("the map has no such floor or view")
        grid = self._get_grid(zone)
        zone_mask = self._survey.points.zone == zone
        detection_counts = np.bincount(
            self._survey.scans.rssi_matrix[zone_mask].indices, minlength=len(self._map.transmitters)
        )
        detected_transmitters = [self._map.transmitters[column] for column in np.flatnonzero(detection_counts)]
        transmitter = (
            transmitter if transmitter in detected_transmitters else self._map.transmitters[detection_counts.argmax()]
        )
        if view == "level":
            values = mask_undetected_rssi(self._predict(grid.centers, [transmitter]))[:, 0].astype(np.float64)
        else:
            coverage = self._get_coverage(zone)
            values = coverage.strongest_dbm if view == "strongest" else coverage.uncertainty_db
        color_range = compute_color_range(values, view)
        cell_values = np.where(
            np.isnan(values), _CELL_UNDETECTED, np.interp(values, color_range, (_CELL_MIN, _CELL_MAX)).round()
        )
        image, (left, right, bottom, top) = grid.rasterize(cell_values, zone)
        surveyed_m = self._survey.points[zone_mask].find_unique()[0].xy_m
        return {
            "cells": b64encode(np.nan_to_num(image, nan=_CELL_OUTSIDE).astype(np.uint8)[::-1].tobytes()).decode(),
            "columns": image.shape[1],
            "bounds_m": [float(edge_m) for edge_m in (left, bottom, right, top)],
            "range": color_range,
            "surveyed_m": surveyed_m[:: len(surveyed_m) // _MAX_SURVEY_MARKERS + 1].round(2).tolist(),
            "transmitters": sorted(detected_transmitters),
            "transmitter": transmitter,
        }

    def _build_grid(self, zone: int) -> MapGrid:
        return build_grid(self._survey, [zone], _GRID_CELL_COUNT)

    def _compute_coverage(self, zone: int) -> Coverage:
        return compute_coverage(self._predict, self._get_grid(zone).centers, self._survey.fixed_transmitters)


@contextmanager
def open_renderer(site: str, version: int | None) -> Iterator[MapRenderer]:
    """Yield a map's renderer under the render lock.

    The metadata is requested on every call, so a cached map is served only to a caller authorized to download it.
    """
    maps = get_client().maps
    metadata = maps.describe(site, version).map
    if not _render_lock.acquire(timeout=_RENDER_LOCK_TIMEOUT_S):  # limits rendering to one core and few server threads
        raise ServiceUnavailable("the console is drawing another map; trying again")
    try:
        renderer = _renderer_cache.pop(metadata.sha256, None)
        if renderer is None:
            renderer = MapRenderer(maps.download(site, metadata.version), metadata.size_bytes)
        while _renderer_cache and (
            len(_renderer_cache) >= _MAX_CACHED_MAPS
            or sum(cached_renderer.size_bytes for cached_renderer in (renderer, *_renderer_cache.values()))
            > _MAX_CACHED_BYTES
        ):
            del _renderer_cache[next(iter(_renderer_cache))]
        _renderer_cache[metadata.sha256] = renderer
        yield renderer
    finally:
        _render_lock.release()
