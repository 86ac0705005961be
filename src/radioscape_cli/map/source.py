"""Resolve a command's MAP argument to a file or a version on a platform, and describe surveys and maps as text."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from radioscape.errors import InputError
from radioscape.radiomap.grid import PredictFunction, wrap_with_interpolator
from radioscape.radiomap.maps import RadioMap, open_map
from radioscape.radiomap.reading import read_scans
from radioscape.radiomap.results import Fixes
from radioscape.radiomap.survey import Points, Scans, Survey
from radioscape_cli.messages import format_count, print_message
from radioscape_cli.options import check_choice, create_client, get_table_options
from radioscape_cli.versions import find_stored_version, match_site_reference

if TYPE_CHECKING:
    from radioscape.client.maps import MapsClient


@dataclass(frozen=True)
class MapSource:
    """A map, and the functions that query it locally or on a platform."""

    name: str
    radio_map: RadioMap
    locate: Callable[[Scans], Fixes]
    predict: PredictFunction
    predict_detected: PredictFunction  # for grids: skips undetected transmitters, the majority on a large site


def open_map_source(
    name: str, server: str | None, *, interpolator: str | None = None, needs_coordinates: bool = True
) -> MapSource:
    """Open the file, SITE or SITE@VERSION that `name` refers to, predicting with `interpolator` if it is given."""
    if interpolator:
        from radioscape.radiomap.interpolation import INTERPOLATORS

        check_choice(interpolator, INTERPOLATORS, "--interpolator")
    source = (
        _open_site_map(*site, server)
        if server and (site := match_site_reference(name))
        else _open_map_file(name, server)
    )
    survey = source.radio_map.survey
    if needs_coordinates and not survey.has_coordinates:
        raise InputError(f"{name}: its survey has rooms but no coordinates, so it can only locate")
    if survey.simulated:
        print_message(f"{name}: its survey is simulated")
    if interpolator and interpolator != "gp":  # the map already contains a fitted Gaussian process
        predict = wrap_with_interpolator(source.predict_detected, survey, interpolator)
        return replace(source, predict=predict, predict_detected=predict)
    return source


def _open_map_file(path: str, server: str | None) -> MapSource:
    radio_map = open_map(path)
    name = Path(path).name
    if server:
        maps = create_client(server).maps
        if stored_version := find_stored_version(path, maps.versions(), server, "map", "map"):
            return _build_remote_source(name, radio_map, maps, stored_version.site, stored_version.version)
    return MapSource(
        name, radio_map, radio_map.locate, radio_map.predict, partial(radio_map.predict, detected_only=True)
    )


def _open_site_map(site: str, version: int | None, server: str) -> MapSource:
    maps = create_client(server).maps
    version = maps.describe(site, version).map.version
    return _build_remote_source(f"{site}@{version}", maps.download(site, version), maps, site, version)


def _build_remote_source(name: str, radio_map: RadioMap, maps: "MapsClient", site: str, version: int) -> MapSource:
    """Return a source that is pinned to `version`, even if another version is activated later."""
    locate = partial(maps.locate, site, version=version)
    predict = partial(maps.predict, site, version=version)
    return MapSource(name, radio_map, locate, predict, partial(radio_map.predict, detected_only=True))


@dataclass(frozen=True)
class ScanLocator:
    """Reads scans in a map's format and locates them."""

    survey_template: Survey  # only its transmitters, bands, zones, origin and has_coordinates are meaningful
    missing_dbm: float | None
    locate: Callable[[Scans], Fixes]

    def read_scans(self, path: str, missing_dbm: float | None, sheet: str | None, rssi_format: str = "dbm") -> Scans:
        return read_scans(
            path,
            self.missing_dbm if missing_dbm is None else missing_dbm,
            sheet,
            self.survey_template,
            rssi_format,
            **get_table_options(),
        )


def open_locator(name: str, server: str | None) -> ScanLocator:
    if server and (site := match_site_reference(name)):
        return open_site_locator(create_client(server).maps, *site)

    source = open_map_source(name, server, needs_coordinates=False)
    return ScanLocator(source.radio_map.survey, source.radio_map.missing_dbm, source.locate)


def open_site_locator(maps: "MapsClient", site: str, version: int | None = None) -> ScanLocator:
    """Return a locator that queries the platform, using the map's metadata instead of downloading the map."""
    details = maps.describe(site, version)
    version = details.map.version
    names = details.transmitters
    if details.map.simulated:
        print_message(f"{site}@{version}: its survey is simulated")
    if details.frequency_hz:
        xy_m = np.full((1, 2), math.nan if math.isnan(details.map.accuracy.mean_m) else 0.0)
        points = Points(xy_m, np.zeros(1, int), details.zones)
        missing_rssi_dbm = np.full((1, len(names)), np.nan)
        survey_template = Survey(
            points, Scans.from_dense(names, missing_rssi_dbm), np.array(details.frequency_hz), details.origin
        )
    else:  # metadata is immutable, so a map stored by an earlier release has its bands only in its file
        survey_template = maps.download(site, version).survey
    return ScanLocator(survey_template, details.missing_dbm, partial(maps.locate, site, version=version))


def describe_survey(survey: Survey) -> str:
    """Return the survey's scan, transmitter, position and zone counts as text."""
    zones = survey.points.zones
    location_phrases = [f"at {format_count(len(survey.points.find_unique()[0]), 'position')}"] * survey.has_coordinates
    for preposition, zone_level, names in (
        ("in", "room", {zone for zone in zones if zone.room}),
        ("on", "floor", {(zone.building, zone.floor) for zone in zones if zone.floor}),
        ("in", "building", {zone.building for zone in zones if zone.building}),
    ):
        location_phrases += [f"{preposition} {format_count(len(names), zone_level)}"] * bool(names)
    scans = format_count(len(survey), "simulated scan" if survey.simulated else "scan")
    return f"{scans} of {format_count(len(survey.scans.transmitters), 'transmitter')} {' '.join(location_phrases)}"


def get_zone_level(survey: Survey) -> str:
    """Return "room", "floor" or "building", the finest level at which zones differ; "" for a single zone."""
    zones = survey.points.zones
    return next(
        (level for level in ("room", "floor", "building") if len({zone.to_dict()[level] for zone in zones}) > 1), ""
    )


def describe_accuracy(radio_map: RadioMap) -> str:
    """Return the map's cross-validated accuracy as text."""
    accuracy = radio_map.accuracy
    accuracy_phrases = []
    if math.isfinite(accuracy.mean_m):
        accuracy_phrases.append(
            f"an error of {accuracy.mean_m:.2f} m on average"
            f" (half within {accuracy.median_m:.2f} m, 9 in 10 within {accuracy.percentile_90_m:.2f} m)"
        )
    if (zone_level := get_zone_level(radio_map.survey)) and math.isfinite(accuracy.zone_hit):
        accuracy_phrases.append(f"the right {zone_level} {accuracy.zone_hit:.1%} of the time")
    if not accuracy_phrases:
        return "The survey is too small to tell what error to expect"
    held_out = format_count(accuracy.positions, "position") if radio_map.survey.has_coordinates else "scans"
    method_text = f"Measured by leaving {held_out} out in turn, with 2.5 dB allowed for other devices and days"
    return f"Expect {' and '.join(accuracy_phrases)}\n{method_text}"
