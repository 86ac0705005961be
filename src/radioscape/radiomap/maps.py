"""The radio map, which combines a survey, an RSSI field and a locator, and its file format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from radioscape._core import archive
from radioscape._core.arrays import IndexArray
from radioscape.errors import InputError, make_type_error
from radioscape.radiomap.field import RssiField
from radioscape.radiomap.localization.ensemble import Ensemble
from radioscape.radiomap.reference import REFERENCE_METHODS, Perceptron
from radioscape.radiomap.results import Accuracy, Estimates, Fixes, Levels, RadiusCalibration
from radioscape.radiomap.rssi import validate_scans
from radioscape.radiomap.survey import Points, RssiMatrix, Scans, Survey, Zone, as_rssi_matrix, make_transmitter_key
from radioscape.radiomap.survey_arrays import decode_missing_dbm, decode_survey, encode_missing_dbm, encode_survey

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from radioscape.tables import TableInput


FORMAT_VERSION = 1


class Locator(Protocol):
    """A fitted model that estimates positions from scans."""

    def locate(self, rssi_matrix: RssiMatrix) -> Estimates:
        """Estimate the position of each row of `rssi_matrix`, which has the survey's columns."""

    def to_arrays(self) -> archive.NamedArrays:
        """Return the arrays to store in the map's file."""


@dataclass(frozen=True)
class RadioMap:
    """A model of signal strength over a site, from `build_map` or `open_map`. It is thread-safe.

    Attributes
    ----------
    survey
        The scans and positions that the map was fitted to.
    method
        The name of the localization method.
    accuracy
        The cross-validated accuracy.
    missing_dbm
        A value that means "not detected" in scans, besides the default sentinels.
    """

    survey: Survey
    method: str
    accuracy: Accuracy
    field: RssiField | None  # None for rooms
    locator: Locator
    radius_calibration: RadiusCalibration
    missing_dbm: float | None = None

    @property
    def transmitters(self) -> tuple[str, ...]:
        """The transmitters' names, in column order."""
        return self.survey.scans.transmitters

    @property
    def zones(self) -> tuple[Zone, ...]:
        """The site's distinct combinations of building, floor and room."""
        return self.survey.points.zones

    def locate(self, scans: "Scans | NDArray[Any] | TableInput") -> Fixes:
        """Locate each scan independently. Transmitters are matched by name; unknown and carried ones are ignored.

        Parameters
        ----------
        scans
            `Scans`, a DataFrame or path that `read_scans` accepts, or an array of RSSI in dBm. An array has shape
            (scans, transmitters), the column order of `transmitters`, and NaN for not detected.

        Returns
        -------
        Fixes
            One fix per scan, in order.

        Raises
        ------
        TypeError
            If `scans` has another type.
        InputError
            If the table is invalid, or a reading is positive and implausible as dBm.
        """
        rssi_matrix = self._align_scans(validate_scans(self._convert_scans(scans), self.missing_dbm, self.survey.scans))
        estimates = self.locator.locate(rssi_matrix)
        is_empty = np.diff(rssi_matrix.indptr) == 0
        xy_m = np.where((is_empty | (self.field is None))[:, None], np.nan, estimates.xy_m)
        points = Points(xy_m, np.where(is_empty, -1, estimates.zone), self.zones)
        radius_m = np.where(np.isnan(xy_m[:, 0]), np.nan, self.radius_calibration.compute_radius_m(estimates.spread_m))
        return Fixes(points, radius_m, np.where(is_empty, np.nan, estimates.zone_probability), survey=self.survey)

    def predict(
        self,
        points: "Points | NDArray[Any] | TableInput",
        transmitters: Sequence[str] | None = None,
        detected_only: bool = False,
    ) -> Levels:
        """Predict signal strengths at arbitrary positions.

        Parameters
        ----------
        points
            `Points` with this map's zones, or a DataFrame or path that `read_points` accepts. A map with one
            zone also accepts an array of x and y in meters, of shape (points, 2).
        transmitters
            The transmitters' names. The default is all, in the map's order.
        detected_only
            Return NaN where the detection probability is zero, which is much faster on a large site.

        Returns
        -------
        Levels

        Raises
        ------
        TypeError
            If `points` has another type.
        InputError
            If a point or transmitter is invalid, or the map has only rooms.
        """
        points = self._convert_points(points)
        if points.zones != self.zones:
            raise InputError("the points must have the map's floors and buildings")
        if isinstance(transmitters, str):
            raise make_type_error("transmitters", "a sequence of names", transmitters)
        columns = None
        if transmitters is not None:
            columns = self._find_columns(transmitters)
            is_unknown = columns < 0
            if is_unknown.any():
                raise InputError(f"the map has no transmitter {transmitters[int(is_unknown.argmax())][:80]!r}")
        levels = self.require_field().predict(points, columns, detected_only)
        names = self.transmitters if transmitters is None else tuple(transmitters)
        return replace(levels, transmitters=names, points=points, simulated=self.survey.simulated)

    def plot(self, transmitter: str | None = None) -> "Figure":
        """Plot a heat map of RSSI in dBm, with one panel per floor.

        Parameters
        ----------
        transmitter
            A transmitter's name. The default is the strongest at each position.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from radioscape.radiomap.grid import select_transmitters, select_zones
        from radioscape.radiomap.plotting.heatmap import draw_map

        self.require_field()
        names = () if transmitter is None else select_transmitters(self.survey, [transmitter])
        view = "level" if names else "strongest"
        predict = partial(self.predict, detected_only=True)
        return draw_map(self.survey, predict, view, select_zones(self.survey), names, name="Radio map")

    def require_field(self) -> RssiField:
        """Return the RSSI field, or raise `InputError` if the map has only rooms."""
        if self.field is None:
            raise InputError("this map has only rooms; this operation needs a survey with coordinates")
        return self.field

    def save(self, path: Path | str) -> None:
        """Write the map to `path` atomically, for `open_map`."""
        archive.write_file(self.to_bytes(), path)

    def to_bytes(self) -> bytes:
        """Return the content of the map's file."""
        metadata, arrays = encode_survey(self.survey)
        metadata |= {
            "method": self.method,
            "accuracy": _encode_accuracy(self.accuracy),
            "radius": _encode_radius(self.radius_calibration),
        }
        metadata |= encode_missing_dbm(self.missing_dbm)
        if self.survey.carried_transmitters:
            metadata["carried_transmitters"] = self.survey.carried_transmitters
        arrays = archive.add_prefix("survey", arrays)
        arrays |= archive.add_prefix("field", self.field.to_arrays() if self.field else {})
        arrays |= archive.add_prefix("locator", self.locator.to_arrays())
        return archive.pack_archive("map", FORMAT_VERSION, metadata, arrays)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the map") -> Self:
        """Load a map from the content of its file. `name` identifies it in error messages."""
        with archive.unpack_archive(data, "map", FORMAT_VERSION, name) as (metadata, arrays):
            survey = _decode_map_survey(metadata, arrays)
            method = metadata["method"]
            locator_arrays = archive.select_prefix("locator", arrays)
            field = (
                RssiField.from_arrays(archive.select_prefix("field", arrays), survey)
                if survey.has_coordinates
                else None
            )
            training_set = survey.drop_carried_readings()
            locator = (Perceptron if method in REFERENCE_METHODS else Ensemble).from_arrays(
                locator_arrays, training_set
            )
            accuracy = _decode_accuracy(metadata["accuracy"])
            radius_calibration = _decode_radius(metadata["radius"])
            numbers = [*metadata["accuracy"].values(), *metadata["radius"].values()]
            if not all(type(number) in (int, float) and not abs(number) > 1e15 for number in numbers):
                raise ValueError("accuracy and radius must hold numbers of magnitude at most 1e15")
            if not (isinstance(method, str) and method.isprintable() and isinstance(accuracy.positions, int)):
                raise ValueError("method must be printable text, and accuracy.positions an integer")
            return cls(survey, method, accuracy, field, locator, radius_calibration, decode_missing_dbm(metadata))

    def _align_scans(self, scans: Scans) -> RssiMatrix:
        """Return the readings of the transmitters that the survey detected, in the survey's columns."""
        is_aligned = scans.transmitters == self.transmitters
        rssi_dbm = scans.rssi_matrix.data
        if (
            is_aligned
            and self._has_readings_in_all_columns
            and -np.inf < rssi_dbm.min(initial=0) <= rssi_dbm.max(initial=-1) < 0
        ):
            return as_rssi_matrix(scans.rssi_matrix)  # skips filtering, which takes as long as a perceptron's inference
        return self._training_set.align_readings(
            scans.rssi_matrix, None if is_aligned else self._find_columns(scans.transmitters)
        )

    @cached_property
    def _training_set(self) -> Survey:
        return self.survey.drop_carried_readings()

    @cached_property
    def _has_readings_in_all_columns(self) -> bool:
        return bool(np.bincount(self._training_set.scans.rssi_matrix.indices, minlength=len(self.transmitters)).all())

    def _find_columns(self, names: Sequence[str]) -> IndexArray:
        """Return the column of each name, or -1 if it is unknown."""
        lookup = self._column_by_name
        return np.array(
            [lookup[name] if name in lookup else lookup.get(make_transmitter_key(name), -1) for name in names], int
        )

    @cached_property
    def _column_by_name(self) -> dict[str, int]:
        column_by_exact_name = {name: column for column, name in enumerate(self.transmitters)}
        return {
            make_transmitter_key(name): column for name, column in column_by_exact_name.items()
        } | column_by_exact_name

    def _convert_scans(self, scans: "Scans | NDArray[Any] | TableInput") -> Scans:
        if isinstance(scans, Scans):
            return scans
        if isinstance(scans, np.ndarray):
            _check_matrix(scans, "scans", len(self.transmitters))
            return Scans.from_dense(self.transmitters, np.where(np.isfinite(scans), scans, np.nan))
        from radioscape.radiomap.reading import read_scans
        from radioscape.tables import check_table_input

        check_table_input(scans, "scans", "Scans", "a NumPy array")
        return read_scans(scans, self.missing_dbm, like=self.survey)

    def _convert_points(self, points: "Points | NDArray[Any] | TableInput") -> Points:
        if isinstance(points, Points):
            return points
        if isinstance(points, np.ndarray):
            _check_matrix(points, "points", 2)
            if len(self.zones) > 1:
                raise InputError("the map has several zones, so points must be a table with their floors and buildings")
            if not np.isfinite(points).all():
                raise InputError("points must have finite coordinates")
            return replace(Points.from_xy(np.ascontiguousarray(points)), zones=self.zones)
        from radioscape.radiomap.reading import read_points
        from radioscape.tables import check_table_input

        check_table_input(points, "points", "Points", "a NumPy array")
        return read_points(points, self.survey)

    def __repr__(self) -> str:
        counts = f"{len(self.survey):,} scans, {len(self.transmitters):,} transmitters"
        accuracy = f"mean error {self.accuracy.mean_m:.2f} m" if self.field else f"{len(self.zones):,} rooms"
        return f"<RadioMap {self.method!r}: {counts}, {accuracy}{', simulated' * self.survey.simulated}>"


def open_map(path: Path | str) -> RadioMap:
    """Load a radio map. No code in the file is run.

    Parameters
    ----------
    path
        A file from `RadioMap.save` or `radioscape map build`.

    Returns
    -------
    RadioMap

    Raises
    ------
    InputError
        If the file is missing, damaged or of a newer format.
    """
    return RadioMap.from_bytes(archive.read_file(path), str(path))


def _check_matrix(array: NDArray[Any], parameter_name: str, column_count: int) -> None:
    if array.dtype.kind not in "fiu" or array.shape[1:] != (column_count,):
        expected = f"real numbers of shape ({parameter_name}, {column_count})"
        raise InputError(f"{parameter_name} must be {expected}, got {array.dtype} of shape {array.shape}")


def _encode_accuracy(accuracy: Accuracy) -> dict[str, float]:
    return {
        "mean_m": accuracy.mean_m,
        "median_m": accuracy.median_m,
        "percentile_90_m": accuracy.percentile_90_m,
        "zone_hit": accuracy.zone_hit,
        "positions": accuracy.positions,
    }


def _decode_accuracy(values: dict[str, Any]) -> Accuracy:
    return Accuracy(
        mean_m=values["mean_m"],
        median_m=values["median_m"],
        percentile_90_m=values["percentile_90_m"],
        zone_hit=values["zone_hit"],
        positions=values["positions"],
    )


def _encode_radius(radius: RadiusCalibration) -> dict[str, float]:
    return {"factor": radius.factor, "least_m": radius.min_spread_m}


def _decode_radius(values: dict[str, Any]) -> RadiusCalibration:
    return RadiusCalibration(factor=values["factor"], min_spread_m=values["least_m"])


def _decode_map_survey(metadata: dict[str, Any], arrays: archive.NamedArrays) -> Survey:
    try:
        survey = decode_survey(metadata, archive.select_prefix("survey", arrays))
        survey = replace(survey, carried_transmitters=tuple(metadata.get("carried_transmitters", ())))
        if not set(survey.scans.transmitters).issuperset(survey.carried_transmitters):
            raise ValueError("carried_transmitters must be among transmitters")
        survey.drop_carried_readings().check_sufficient("the survey")
    except InputError as error:  # the survey was valid when the map was built, so the file is corrupt
        raise ValueError(error) from error
    return survey.drop_scan_metadata()
