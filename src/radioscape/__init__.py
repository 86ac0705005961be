"""Radio sensing: spectrum classification, radio maps that locate devices, and device-free tracking.

Each name is imported on first use, so `import radioscape` loads no dependency.

Examples
--------
>>> bursts = radioscape.classify(iq_array, sample_rate_hz=10e6, center_hz=2425e6).to_dataframe()
>>> fixes = radioscape.build_map(survey_dataframe).locate(scans_dataframe).to_dataframe()
>>> tracks = radioscape.calibrate(nodes_dataframe, empty_dataframe).run(links_dataframe).to_dataframe()
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from radioscape.client import Client, ServerError, Tls
    from radioscape.errors import InputError, InputWarning, MissingExtraError, UnavailableError
    from radioscape.radiomap.building import build_map
    from radioscape.radiomap.maps import RadioMap, open_map
    from radioscape.radiomap.reading import read_points, read_scans, read_survey
    from radioscape.radiomap.results import Accuracy, Fixes, Levels
    from radioscape.radiomap.survey import Points, Scans, Survey
    from radioscape.spectrum.classifier import classify
    from radioscape.spectrum.models import Model, load_model
    from radioscape.spectrum.recording import Recording, from_samples, open_recording, read_samples
    from radioscape.spectrum.results import Classification
    from radioscape.tracking.calibration import calibrate
    from radioscape.tracking.links import Frames, Nodes, Positions
    from radioscape.tracking.reading import read_links, read_nodes, read_positions, read_waypoints
    from radioscape.tracking.results import Moment, Tracks
    from radioscape.tracking.tracker import Tracker, open_tracker

__all__ = [
    "Accuracy",
    "Classification",
    "Client",
    "Fixes",
    "Frames",
    "InputError",
    "InputWarning",
    "Levels",
    "MissingExtraError",
    "Model",
    "Moment",
    "Nodes",
    "Points",
    "Positions",
    "RadioMap",
    "Recording",
    "Scans",
    "ServerError",
    "Survey",
    "Tls",
    "Tracker",
    "Tracks",
    "UnavailableError",
    "build_map",
    "calibrate",
    "classify",
    "from_samples",
    "load_model",
    "open_map",
    "open_recording",
    "open_tracker",
    "read_links",
    "read_nodes",
    "read_points",
    "read_positions",
    "read_samples",
    "read_scans",
    "read_survey",
    "read_waypoints",
]

__version__: str

_EXPORTS_BY_MODULE = {
    "radioscape.client": ("Client", "ServerError", "Tls"),
    "radioscape.errors": ("InputError", "InputWarning", "MissingExtraError", "UnavailableError"),
    "radioscape.radiomap.building": ("build_map",),
    "radioscape.radiomap.maps": ("RadioMap", "open_map"),
    "radioscape.radiomap.reading": ("read_points", "read_scans", "read_survey"),
    "radioscape.radiomap.results": ("Accuracy", "Fixes", "Levels"),
    "radioscape.radiomap.survey": ("Points", "Scans", "Survey"),
    "radioscape.spectrum.classifier": ("classify",),
    "radioscape.spectrum.models": ("Model", "load_model"),
    "radioscape.spectrum.recording": ("Recording", "from_samples", "open_recording", "read_samples"),
    "radioscape.spectrum.results": ("Classification",),
    "radioscape.tracking.calibration": ("calibrate",),
    "radioscape.tracking.links": ("Frames", "Nodes", "Positions"),
    "radioscape.tracking.reading": ("read_links", "read_nodes", "read_positions", "read_waypoints"),
    "radioscape.tracking.results": ("Moment", "Tracks"),
    "radioscape.tracking.tracker": ("Tracker", "open_tracker"),
}


def __dir__() -> list[str]:
    """List the public names, including those that are not yet imported."""
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # a type checker would otherwise accept every misspelled name

    def __getattr__(name: str) -> object:
        """Import a public name on first use."""
        if name == "__version__":
            from importlib.metadata import version

            return version("radioscape")
        for module_name, exported_names in _EXPORTS_BY_MODULE.items():
            if name in exported_names:
                globals()[name] = value = getattr(importlib.import_module(module_name), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
