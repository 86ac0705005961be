"""References to the numbered map and tracker versions that a platform stores for each site."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import click

from radioscape_cli.messages import escape_unprintable, print_message

if TYPE_CHECKING:
    from radioscape.v1.radiomap_pb2 import MapVersion
    from radioscape.v1.tracking_pb2 import TrackerVersion

Version: TypeAlias = "MapVersion | TrackerVersion"
_SITE_REFERENCE_PATTERN = re.compile(r"([\w.-]{1,64})(?:@([1-9]\d{0,17}))?")


def match_site_reference(name: str) -> tuple[str, int | None] | None:
    """Parse `name` as SITE or SITE@VERSION. Return None if it is neither, or if a file has that name."""
    if (match := _SITE_REFERENCE_PATTERN.fullmatch(name)) and not Path(name).is_file():
        return match[1], int(match[2]) if match[2] else None
    return None


def parse_site_reference(name: str) -> tuple[str, int | None]:
    """Parse `name` as SITE or SITE@VERSION, for an argument that cannot be a file."""
    site, has_version, version = name.partition("@")
    if has_version and not version.isdecimal():
        raise click.BadParameter(f"VERSION must be an integer, got {version!r}", param_hint="SITE[@VERSION]")
    return site, int(version) if version else None


def find_stored_version(
    path: str, versions: Iterable[Version], server: str, artifact_kind: str, command_group: str
) -> "Version | None":
    """Return the stored version that has the same SHA-256 as the file at `path`, or warn and return None."""
    sha256 = hashlib.sha256(Path(path).read_bytes()).hexdigest()
    if matches := [version for version in versions if version.sha256 == sha256]:
        return max(matches, key=lambda version: version.active)  # replicas have the active version in memory
    print_message(
        f"{path}: {server} does not have this {artifact_kind}, so the work is done here;"
        f" `radioscape {command_group} upload` stores it"
    )
    return None


def print_active_version(stored: Version) -> None:
    click.echo(escape_unprintable(f"{stored.site}@{stored.version} is active"))
