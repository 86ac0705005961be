"""Conversion between a ZIP and its concatenated members. Mutating the ZIP itself would only exercise its checksums."""

import io
import zipfile

_MEMBER_SEPARATOR = b"\n<member>"


def flatten_archive(archive: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(archive)) as zip_file:
        return _MEMBER_SEPARATOR.join(name.encode() + b"\n" + zip_file.read(name) for name in zip_file.namelist())


def build_archive(flattened: bytes) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zip_file:
        for name, content in dict(
            member.partition(b"\n")[::2] for member in flattened.split(_MEMBER_SEPARATOR)
        ).items():
            zip_file.writestr(zipfile.ZipInfo(name[:200].decode(errors="replace")), content)
    return buffer.getvalue()
