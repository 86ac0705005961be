"""The calibrated tracker, its streaming interface and its file format."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from radioscape._core import archive
from radioscape._core.archive import validate_array
from radioscape.errors import InputError
from radioscape.tracking.conversion import convert_to_frames
from radioscape.tracking.filter.session import FilterSession
from radioscape.tracking.links import MAX_ABS_COORDINATE_M, Frames, Grid, Link, Nodes, check_network_size
from radioscape.tracking.measurement.site import SiteModel
from radioscape.tracking.reference import ReferenceSvm
from radioscape.tracking.results import Moment, Report, Tracks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from radioscape.tables import TableInput


FORMAT_VERSION = 1
# These limits bound the memory that a tracker file can make its reader allocate. Calibration stays within them.
MAX_BYTES = 2**28
MAX_CELLS = 4096
_MAX_CELLS_PER_SIDE = 256
MAX_TABLE_ENTRIES = 24_000_000


class Session(Protocol):
    """The tracking state of one stream, from `Tracker.start`. It is not thread-safe."""

    def feed(self, frames: Frames) -> Iterator[Moment]:
        """Track people through the stream's next frames.

        Parameters
        ----------
        frames
            Any number of frames. The results do not depend on how the stream is divided between calls.

        Yields
        ------
        Moment
            One per frame.
        """

    def to_arrays(self) -> archive.NamedArrays:
        """Return a checkpoint from which `Tracker.start` resumes with identical results."""


@dataclass(frozen=True)
class Tracker:
    """A calibrated device-free tracker, from `calibrate` or `open_tracker`. It is thread-safe.

    Attributes
    ----------
    nodes
        The sensor network.
    report
        The calibration's diagnostics: `expected_error_m`, `is_tested`, `weak_links` and `blind`.
    simulated
        Whether the calibration data are from a simulator.
    """

    nodes: Nodes
    model: SiteModel | ReferenceSvm
    report: Report
    simulated: bool

    @property
    def links(self) -> tuple[Link, ...]:
        """The calibrated links."""
        return self.model.links

    @property
    def grid(self) -> Grid:
        """The cells of the occupancy maps."""
        return self.model.grid

    @property
    def method(self) -> str:
        """The calibration method: "auto" or "reference"."""
        return "auto" if isinstance(self.model, SiteModel) else "reference"

    def start(self, state: archive.NamedArrays | None = None) -> Session:
        """Start incremental tracking of one stream.

        Parameters
        ----------
        state
            A checkpoint from `Session.to_arrays` to resume from.

        Returns
        -------
        Session
            Its `feed` takes `Frames` and yields one `Moment` per frame.
        """
        return FilterSession(self.model, state) if isinstance(self.model, SiteModel) else self.model.start(state)

    def run(self, frames: "Frames | TableInput") -> Tracks:
        """Track people through a whole recording.

        Parameters
        ----------
        frames
            `Frames`, or a DataFrame or path that `read_links` accepts: timestamps and each link's RSSI in dBm.

        Returns
        -------
        Tracks

        Raises
        ------
        TypeError
            If `frames` has another type.
        InputError
            If the table is invalid.
        """
        frames = convert_to_frames(frames, self.nodes, "frames")
        tracks = Tracks.from_moments(self.start().feed(frames))
        return replace(tracks, nodes=self.nodes, simulated=self.simulated or frames.simulated)

    def plot(self) -> "Figure":
        """Plot the nodes, the links and the areas without coverage.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from radioscape.tracking.plotting.site import PlotContext, draw_site

        return draw_site(PlotContext(self, "Tracker", self.simulated))

    def save(self, path: Path | str) -> None:
        """Write the tracker to `path` atomically, for `open_tracker`."""
        archive.write_file(self.to_bytes(), path)

    def to_bytes(self) -> bytes:
        """Return the content of the tracker's file."""
        grid = self.grid
        metadata = {
            "method": self.method,
            "nodes": self.nodes.names,
            "links": [[link.sender, link.receiver, link.channel] for link in self.links],
            "grid": {
                "x_m": grid.x_m,
                "y_m": grid.y_m,
                "cell_m": grid.cell_m,
                "columns": grid.columns,
                "rows": grid.rows,
            },
            "report": {
                "expected_error_m": self.report.expected_error_m,
                "is_tested": self.report.is_tested,
                "weak_links": self.report.weak_links,
            },
            "simulated": self.simulated,
        }
        arrays: archive.NamedArrays = {
            "nodes_m": self.nodes.xy_m,
            "blind": self.report.blind,
            **archive.add_prefix("model", self.model.to_arrays()),
        }
        return archive.pack_archive("tracker", FORMAT_VERSION, metadata, arrays)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the tracker") -> Self:
        """Load a tracker from the content of its file. `name` identifies it in error messages."""
        with archive.unpack_archive(data, "tracker", FORMAT_VERSION, name, MAX_BYTES) as (metadata, arrays):
            try:
                nodes, links, grid = _parse_network(metadata, arrays)
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
            report_fields = metadata["report"]
            model_arrays = archive.select_prefix("model", arrays)
            weak_links = tuple(
                (_validate_text(link), _validate_text(reason)) for link, reason in report_fields["weak_links"]
            )
            blind = validate_array(arrays["blind"], *grid.shape, value_range=(0, 1))
            report = Report(
                float(report_fields["expected_error_m"]), bool(report_fields["is_tested"]), weak_links, blind
            )
            if metadata["method"] == "reference":
                return cls(
                    nodes, ReferenceSvm.from_arrays(model_arrays, links, grid), report, bool(metadata["simulated"])
                )
            return cls(
                nodes, SiteModel.from_arrays(model_arrays, nodes, links, grid), report, bool(metadata["simulated"])
            )

    def __repr__(self) -> str:
        counts = f"{len(self.nodes.names):,} nodes, {len(self.links):,} links"
        error = f"expected error {self.report.expected_error_m:.2f} m"
        return f"<Tracker {self.method!r}: {counts}, {error}{', simulated' * self.simulated}>"


def open_tracker(path: Path | str) -> Tracker:
    """Load a tracker. No code in the file is run.

    Parameters
    ----------
    path
        A file from `Tracker.save` or `radioscape track calibrate`.

    Returns
    -------
    Tracker

    Raises
    ------
    InputError
        If the file is missing, damaged or of a newer format.
    """
    return Tracker.from_bytes(archive.read_file(path), str(path))


def _parse_network(metadata: dict[str, Any], arrays: archive.NamedArrays) -> tuple[Nodes, tuple[Link, ...], Grid]:
    """Return the validated nodes, links and grid of a tracker file."""
    node_count = len(metadata["nodes"])
    check_network_size(node_count, len(metadata["links"]))
    validate_coordinates = partial(
        validate_array, value_range=(-MAX_ABS_COORDINATE_M, MAX_ABS_COORDINATE_M), dtype=np.float64
    )
    nodes = Nodes(tuple(map(_validate_text, metadata["nodes"])), validate_coordinates(arrays["nodes_m"], node_count, 2))
    links = tuple(Link(*map(_validate_text, link)) for link in metadata["links"])
    grid_fields = metadata["grid"]
    x_m, y_m, cell_m = validate_coordinates(
        np.array([grid_fields["x_m"], grid_fields["y_m"], grid_fields["cell_m"]]), 3
    ).tolist()
    grid = Grid(x_m, y_m, cell_m, operator.index(grid_fields["columns"]), operator.index(grid_fields["rows"]))
    nodes.get_endpoints(links)
    if (
        len(set(nodes.names)) < node_count
        or not 0 < len(set(links)) == len(links)
        or cell_m < 1e-9
        or min(grid.shape) < 1
    ):
        raise ValueError("a tracker needs unique nodes, one or more unique links and a nonempty grid")
    cell_count = grid.rows * grid.columns
    if cell_count > MAX_CELLS or max(grid.shape) > _MAX_CELLS_PER_SIDE:
        raise InputError(f"a tracker has at most {MAX_CELLS:,} cells, and {_MAX_CELLS_PER_SIDE} along a side")
    if cell_count * (len(links) + math.comb(node_count, 2)) > MAX_TABLE_ENTRIES:
        raise InputError(f"a tracker's cells times its links and pairs of nodes are at most {MAX_TABLE_ENTRIES:,}")
    return nodes, links, grid


def _validate_text(value: str) -> str:
    """Return `value`. Raise AttributeError or ValueError unless it is a valid Unicode string."""
    return value.encode().decode()
