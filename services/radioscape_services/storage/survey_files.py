"""Survey manifests: which stored files make up a survey, and their totals."""

import hashlib
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import orjson

from radioscape._core import archive
from radioscape._core.arrays import Float64Array
from radioscape.radiomap.rssi import validate_scans
from radioscape.radiomap.screening import find_stale_scans
from radioscape.radiomap.survey import Survey, make_transmitter_key
from radioscape.radiomap.survey_arrays import decode_missing_dbm, decode_survey
from radioscape.rpc.radiomap import encode_survey_file
from radioscape.v1 import radiomap_pb2 as messages

_LEGACY_MAP_FORMAT = 1  # the only map format that a site of store format 1 can hold
_MATCH_TOLERANCE = 1e-3  # m and dB; merging rounds positions to 0.1 mm


@dataclass
class SurveyManifest:
    """A survey as references to stored files, so that versions can share them."""

    files: list[tuple[str, int]] = field(default_factory=list)  # SHA-256 and size in bytes, in merge order
    scan_count: int = 0
    reading_count: int = 0
    transmitters: set[str] = field(default_factory=set)
    zones: set[str] = field(default_factory=set)
    coordinates: set[messages.Coordinates.ValueType] = field(default_factory=set)  # a valid survey has one kind

    @classmethod
    def from_file(cls, content: bytes, survey: Survey) -> Self:
        """Describe one file, whose decoded `content` is `survey`."""
        coordinates = messages.COORDINATES_DEGREES if survey.origin else messages.COORDINATES_METRES
        return cls(
            files=[(compute_digest(content), len(content))],
            scan_count=len(survey),
            reading_count=int(survey.scans.rssi_matrix.nnz),
            transmitters=set(map(make_transmitter_key, survey.scans.transmitters)),
            zones={orjson.dumps([zone.building, zone.floor, zone.room]).decode() for zone in survey.points.zones},
            coordinates={coordinates if survey.has_coordinates else messages.COORDINATES_ROOMS},
        )

    @classmethod
    def from_json(cls, data: bytes | str) -> Self:
        fields = orjson.loads(data)
        return cls(
            files=[(digest, size_bytes) for digest, size_bytes in fields["files"]],
            scan_count=fields["scan_count"],
            reading_count=fields["reading_count"],
            transmitters=set(fields["transmitters"]),
            zones=set(fields["zones"]),
            coordinates=set(fields["coordinates"]),
        )

    @classmethod
    def concatenate(cls, manifests: Iterable["SurveyManifest"]) -> Self:
        result = cls()
        for manifest in manifests:
            result.files += manifest.files
            result.scan_count += manifest.scan_count
            result.reading_count += manifest.reading_count
            result.transmitters |= manifest.transmitters
            result.zones |= manifest.zones
            result.coordinates |= manifest.coordinates
        return result

    @property
    def digests(self) -> list[str]:
        return [digest for digest, _ in self.files]

    def to_json(self) -> bytes:
        return orjson.dumps(
            {
                "files": self.files,
                "scan_count": self.scan_count,
                "reading_count": self.reading_count,
                "transmitters": sorted(self.transmitters),
                "zones": sorted(self.zones),
                "coordinates": sorted(self.coordinates),
            }
        )

    def to_message(self) -> messages.StoredSurvey:
        return messages.StoredSurvey(
            scan_count=self.scan_count,
            transmitter_count=len(self.transmitters),
            zone_count=len(self.zones),
            reading_count=self.reading_count,
            part_count=len(self.files),
            size_bytes=sum(size_bytes for _, size_bytes in self.files),
            coordinates=min(self.coordinates, default=messages.COORDINATES_UNSPECIFIED),
        )


@dataclass(frozen=True)
class PendingSurvey:
    """The file of one `AddSurvey` call, until a map includes it."""

    manifest: SurveyManifest
    replaces: bool = False
    skip_if_repeated: bool = False  # equal points, or a single scan, may be a device's next reading
    build_id: str = ""  # if set, it is not part of the site's survey unless this build succeeds
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        fields = orjson.loads(data)
        manifest = SurveyManifest.from_json(fields["manifest"])
        return cls(manifest, fields["replaces"], fields["skip_if_repeated"], fields["build_id"], fields["id"])

    def as_addition(self) -> Self:
        return replace(self, replaces=False)

    def to_json(self) -> bytes:
        return orjson.dumps(
            {
                "manifest": self.manifest.to_json().decode(),
                "replaces": self.replaces,
                "skip_if_repeated": self.skip_if_repeated,
                "build_id": self.build_id,
                "id": self.id,
            }
        )


def apply_pending(base: SurveyManifest, entries: Iterable[PendingSurvey]) -> SurveyManifest:
    """Return `base` after each of `entries` has replaced it or been appended to it."""
    manifests = [base]
    digests = set(base.digests)
    for entry in entries:
        if entry.replaces:
            manifests.clear()
            digests.clear()
        if not (entry.skip_if_repeated and digests.issuperset(entry.manifest.digests)):
            manifests.append(entry.manifest)
            digests.update(entry.manifest.digests)
    return SurveyManifest.concatenate(manifests)


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def extract_legacy_survey(map_content: bytes) -> tuple[bytes, Survey]:
    """Return the survey in a format 1 map, encoded and decoded, without loading the map's locator."""
    with archive.unpack_archive(map_content, "map", _LEGACY_MAP_FORMAT, "the stored map") as (metadata, arrays):
        survey = decode_survey(metadata, archive.select_prefix("survey", arrays))
        return encode_survey_file(survey, decode_missing_dbm(metadata)), survey


def reduce_to_map_survey(survey: Survey, missing_dbm: float | None) -> Survey:
    """Return what a map built from `survey` would hold of it. Raise `InputError` if its readings are not in dBm."""
    survey = replace(survey, scans=validate_scans(survey.scans, missing_dbm))
    is_stale = find_stale_scans(survey)
    return (survey[~is_stale] if is_stale.any() else survey).drop_scan_metadata()


def summarize_scans(survey: Survey, origin_survey: Survey) -> Float64Array:
    """Return x, y and the RSSI sum of each scan, in the frame of `origin_survey`. Merging preserves all three."""
    xy_m = survey.points.xy_m
    if survey.origin and origin_survey.origin:
        xy_m = origin_survey.origin.to_meters(*survey.origin.to_degrees(xy_m))
    return np.column_stack([xy_m, survey.scans.rssi_matrix.astype(np.float64).sum(axis=1)])


def count_merged_parts(surveys: Sequence[Survey], merged: Survey) -> int:
    """Return how many leading `surveys` were merged to give `merged`, or 0 if it has other scans."""
    scan_counts = np.cumsum([len(survey) for survey in surveys]).tolist()
    if len(merged) not in scan_counts:
        return 0
    survey_count = int(scan_counts.index(len(merged))) + 1
    expected = np.concatenate([summarize_scans(survey, merged) for survey in surveys[:survey_count]])
    is_equal = np.allclose(summarize_scans(merged, merged), expected, 0, _MATCH_TOLERANCE, equal_nan=True)
    return survey_count if is_equal else 0
