"""Identification of containers, archives and text, whose bytes must not be read as raw samples."""

import codecs
import re
import zlib

from radioscape.errors import InputError

HEAD_BYTES = 4096  # the number of leading bytes that identify a file

WAV = "a WAV file"
NUMPY = "a NumPy array file"
MATLAB = "a MATLAB file"
SDRANGEL = "an SDRangel recording"
ZIP = "a zip archive"
_READABLE_FORMATS = (WAV, NUMPY, MATLAB, SDRANGEL)

_GNU_RADIO_FORMAT_NAME = "a GNU Radio metadata file, with headers among its samples"
_UNPACK_HINT = "unpack it first"
_CONVERT_HINT = "convert it to SigMF, WAV or raw samples"
_NOT_SAMPLES_HINT = "I/Q samples are needed"

# Each signature has at least 27 fixed bits, so raw samples match one less than once in 10 million files.
_SIGNATURES: tuple[tuple[bytes, str, str], ...] = (
    (rb"(RIFF|RF64|BW64)....WAVE", WAV, ""),
    (rb"\x93NUMPY", NUMPY, ""),
    (rb"MATLAB \d\.\d MAT-file", MATLAB, ""),
    (rb"PK(\x03\x04|\x05\x06|\x07\x08)", ZIP, _UNPACK_HINT),
    (rb"\x1f\x8b\x08[\x00-\x1f]", "a gzip archive", _UNPACK_HINT),
    (rb"BZh[1-9]1AY&SY", "a bzip2 archive", _UNPACK_HINT),
    (rb"\xfd7zXZ\x00", "an xz archive", _UNPACK_HINT),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", _UNPACK_HINT),
    (rb"\x04\x22\x4d\x18", "an LZ4 archive", _UNPACK_HINT),
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", _UNPACK_HINT),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK_HINT),
    (rb".{257}ustar", "a tar archive", _UNPACK_HINT),
    (
        rb"\x09\x07\x02\x00.{0,200}rx_rate",
        _GNU_RADIO_FORMAT_NAME,
        "record it with a File Sink, or with detached headers",
    ),
    (rb"(.{512})?\x89HDF\r\n\x1a\n", "an HDF5 file", _CONVERT_HINT),
    (rb"BLUE(IEEE|EEEI)", "a MIDAS BLUE file", _CONVERT_HINT),
    (rb"TDSm", "a LabVIEW TDMS file", _CONVERT_HINT),
    (rb"VRLP", "a VITA 49 packet stream", _CONVERT_HINT),
    (rb"\{TYPE: ?SM", "a Rohde & Schwarz waveform file", _CONVERT_HINT),
    (rb"RSASIQHT|<DataFile", "a Tektronix I/Q file", _CONVERT_HINT),
    (rb"DSFH", "an Aaronia RTSA file", _CONVERT_HINT),
    (rb"ZIQ[_2]", "a SatDump ZIQ file", _CONVERT_HINT),
    (rb"Octave-1-[LB]", "an Octave binary file", "save it with save -v7"),
    (rb"\x80[\x04\x05]\x95....\x00{4}|\x80[\x02\x03].{0,200}c(numpy|torch)", "a Python pickle", "use numpy.save"),
    (rb"PAR1|ARROW1", "a Parquet or Arrow table", _CONVERT_HINT),
    (rb"SIMPLE  =", "a FITS file", _CONVERT_HINT),
    (rb"fLaC", "a FLAC file", _CONVERT_HINT),
    (rb"OggS\x00", "an Ogg file", _CONVERT_HINT),
    (rb"riff\x2e\x91\xcf\x11", "a Wave64 file", _CONVERT_HINT),
    (rb"RIFX....WAVE", "a big-endian WAV file", _CONVERT_HINT),
    (rb"FORM....AIF[FC]", "an AIFF file", _CONVERT_HINT),
    (rb"caff\x00\x01", "a Core Audio file", _CONVERT_HINT),
    (rb"\.snd\x00", "a Sun audio file", _CONVERT_HINT),
    (rb"ID3[\x02-\x04]\x00", "an MP3 file", _NOT_SAMPLES_HINT),
    (rb"\x00\x00..ftyp|\x1a\x45\xdf\xa3|RIFF....(AVI |WEBP)", "a video or image file", _NOT_SAMPLES_HINT),
    (
        rb"\xd4\xc3\xb2\xa1|\xa1\xb2\xc3\xd4|\x4d\x3c\xb2\xa1|\xa1\xb2\x3c\x4d",
        "a pcap packet capture",
        _NOT_SAMPLES_HINT,
    ),
    (rb"\n\r\r\n....(\x4d\x3c\x2b\x1a|\x1a\x2b\x3c\x4d)", "a pcapng packet capture", _NOT_SAMPLES_HINT),
    (rb"\x89PNG\r\n", "a PNG image", _NOT_SAMPLES_HINT),
    (rb"\xff\xd8\xff[\xe0\xe1]..(JFIF|Exif)", "a JPEG image", _NOT_SAMPLES_HINT),
    (rb"GIF8[79]a", "a GIF image", _NOT_SAMPLES_HINT),
    (rb"%PDF-", "a PDF document", _NOT_SAMPLES_HINT),
    (rb"<\?xml ", "an XML document", _NOT_SAMPLES_HINT),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1", "an Office document", _NOT_SAMPLES_HINT),
    (rb"SQLite format 3", "an SQLite database", _NOT_SAMPLES_HINT),
    (rb"\x7fELF[\x01\x02]", "an executable", _NOT_SAMPLES_HINT),
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# 8-bit samples with a DC offset can all be printable, so text also needs a separator or a known syntax.
_TEXT_SYNTAX = re.compile(r'\s|\A[\[{]+["\d-]|\A[-+\d.eij()]+([,;][-+\d.eij()]*){8}')
_TERMINAL_ESCAPE = re.compile(r"\x1b\[[\d;]*[A-Za-z]?")  # colors in a captured log
_HEX_OR_BASE64 = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\dA-Za-z+/=]{256,}", re.ASCII)
_NUMBER_LINES = re.compile(r"([-+\d.,; \t]*\d\r?\n){2}")
_MIN_DISTINCT_CHARACTERS = 8  # a constant carrier has only a few distinct bytes
_MIN_TEXT_BYTE_VALUES = 16
_MIN_ASCII_FRACTION = 0.9  # of text in an 8-bit code page


def identify_format(head: bytes) -> tuple[str, str]:
    """Return the format of a file that starts with `head` and advice on reading it, or two empty strings."""
    for signature, format_name, hint in _SIGNATURES:
        if re.match(signature, head, re.DOTALL):
            return format_name, hint
    if zlib.crc32(head[:28]).to_bytes(4, "little") == head[28:32]:  # SDRangel's header has a CRC but no signature
        return SDRANGEL, ""
    if _is_text(head[:HEAD_BYTES]):
        return "text", "binary I/Q samples are needed, which numpy.save or radioscape's write_sigmf can write"
    return "", ""


def reject_container(head: bytes) -> None:
    """Raise InputError if bytes that should be raw samples start with a known header or are text."""
    format_name, hint = identify_format(head)
    if format_name in _READABLE_FORMATS:
        hint = "open it directly as a file"
    if format_name:
        raise InputError(f"the data is {format_name}, not raw samples; {hint}")


def _is_text(head: bytes) -> bool:
    encoding = _detect_encoding(head)
    text = _TERMINAL_ESCAPE.sub("", head.decode(encoding, errors="replace"))
    if _CONTROL_CHARACTER.search(text):
        return False
    # Lines of words in any 8-bit code page. Samples that include 10 and 32 also include the values between them.
    if encoding == "utf-8" and min(text.count("\n"), text.count(" ")) > 2 and len(set(head)) >= _MIN_TEXT_BYTE_VALUES:
        return True
    if len(set(text)) < _MIN_DISTINCT_CHARACTERS:
        return bool(_NUMBER_LINES.match(text))
    if _HEX_OR_BASE64.fullmatch(text):
        return True
    is_valid_utf8 = encoding == "utf-8" and "\ufffd" not in text[:-1]  # the last character may be incomplete
    is_mostly_ascii = len(text.encode("ascii", errors="ignore")) >= _MIN_ASCII_FRACTION * len(text)
    return (is_valid_utf8 or is_mostly_ascii) and bool(_TEXT_SYNTAX.search(text))


def _detect_encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no byte order mark, UTF-16 is recognized by ASCII lines with a zero in every other byte.
    for encoding, low_bytes, high_bytes in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if b"\n" in low_bytes and not any(high_bytes):
            return encoding
    return "utf-8"
