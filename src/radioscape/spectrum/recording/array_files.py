"""Arrays saved by NumPy (.npy, .npz) and MATLAB (.mat). Nothing is unpickled."""

import io
import math
import subprocess
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from radioscape.errors import InputError
from radioscape.spectrum.recording.arrays import as_iq_values
from radioscape.spectrum.recording.assembly import RecordingFormat, assemble_with_header
from radioscape.spectrum.recording.raw_files import parse_raw_name
from radioscape.spectrum.recording.storage import ByteArray, Dataset, Datatype, ReadBytes, create_file_dataset
from radioscape.spectrum.recording.types import Recording

MAX_LOADED_BYTES = 512 << 20  # .npz and MATLAB files before v7.3 cannot be read in blocks
_MATLAB_ELEMENT_BYTES = 16  # a complex double; the file's listing does not say which arrays are complex
_HDF5_MAT_HEADER = b"MATLAB 7.3"
_MIN_SAMPLE_COUNT = 16  # shorter arrays are settings
_TIME_CHECK_ROW_COUNT = 1024
_MIN_SETTING_HZ = 1e5  # a smaller rate or frequency may be in kHz, MHz or GHz
_SAMPLE_RATE_NAMES = ("fs", "samplerate", "sampleratehz", "samprate", "samplingrate")
_COMPONENT_NAMES = (("i", "q"), ("re", "im"), ("real", "imag"))
_CENTER_NAMES = ("fc", "centerhz", "centerfreq", "centerfrequency", "centrefrequency", "inputcenter")
# The libraries have no single exception type for a damaged file.
_PARSE_ERRORS = (
    *(ValueError, TypeError, LookupError, ArithmeticError, EOFError, OSError, RuntimeError, MemoryError),
    *(SyntaxError, UnboundLocalError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)

_ReadValues = Callable[[int, int], NDArray[Any]]
"""Returns I and Q in shape (count, 2), given the first sample and the end sample."""


def open_npy(name: str, path: Path, overrides: RecordingFormat) -> Recording:
    """Open a .npy file, memory-mapped."""
    with _translate_parse_errors("NumPy"):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    values = _to_iq_values(array, overrides)
    if values.flags.c_contiguous and np.may_share_memory(values, array):
        dataset = create_file_dataset(path, array.offset, values.nbytes)
    else:
        dataset = _create_array_dataset(values)
    recording = _assemble_array(name, path, dataset, values.dtype, {}, overrides)
    if extra_bytes := path.stat().st_size - array.offset - array.nbytes:
        warning = (
            f"the {extra_bytes:,} bytes after its first array are not read;"
            " if numpy.save appended more arrays, concatenate them and save the result"
        )
        return replace(recording, notices=(*recording.notices, warning))
    return recording


def open_npz(name: str, path: Path, overrides: RecordingFormat, variable: str | None) -> Recording:
    """Open one array of a .npz file."""
    with path.open("rb") as file:
        return _open_variables(name, path, _load_npz(file), overrides, variable)


def open_mat(name: str, path: Path, overrides: RecordingFormat, variable: str | None) -> Recording:
    """Open one variable of a MATLAB file of any version."""
    with path.open("rb") as file:
        is_hdf5 = file.read(len(_HDF5_MAT_HEADER)) == _HDF5_MAT_HEADER
    if is_hdf5:
        with _translate_parse_errors("MATLAB"):
            return _open_hdf5_mat(name, path, overrides, variable)
    # One damaged type code makes SciPy's reader segfault, which must not end the caller's process.
    command = [sys.executable, "-P", "-m", __name__, str(path.absolute())]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if process.returncode:
        stderr_lines = process.stderr.decode(errors="replace").splitlines()
        has_message = process.returncode > 0 and stderr_lines
        raise InputError(stderr_lines[-1] if has_message else "the MATLAB file is damaged, or too large for the memory")
    return _open_variables(name, path, _load_npz(io.BytesIO(process.stdout)), overrides, variable)


def _convert_mat_to_npz(path: str, output: IO[bytes]) -> None:
    """Write the numeric variables of a MATLAB file before v7.3 as a .npz archive."""
    from scipy.io import matlab

    with _translate_parse_errors("MATLAB", matlab.MatReadError):
        element_counts = [math.prod(shape) for _, shape, _ in matlab.whosmat(path)]
        _check_loaded_size(max(sum(element_counts) * _MATLAB_ELEMENT_BYTES, Path(path).stat().st_size))
        variables = dict(_flatten_structs(matlab.loadmat(path, simplify_cells=True)))
        _check_loaded_size(sum(array.nbytes for array in variables.values()))  # the listing omits struct fields
    with zipfile.ZipFile(output, "w") as archive:  # numpy.savez cannot take a variable named "file"
        for key, array in variables.items():
            with archive.open(f"{key}.npy", "w") as member:
                np.save(member, array)


def _load_npz(file: IO[bytes]) -> dict[str, NDArray[Any]]:
    with _translate_parse_errors("NumPy"), np.load(file, allow_pickle=False) as archive:
        _check_loaded_size(sum(member.file_size for member in archive.zip.infolist()))
        return dict(_load_numeric_members(archive))


@contextmanager
def _translate_parse_errors(format_name: str, *library_errors: type[Exception]) -> Iterator[None]:
    parse_errors: tuple[type[Exception], ...] = (*_PARSE_ERRORS, *library_errors)
    try:
        yield
    except (InputError, PermissionError):
        raise
    except parse_errors as error:
        reason = str(error).partition("\n")[0][:120]
        raise InputError(f"the {format_name} file is truncated, damaged or not numeric: {reason}") from None


def _check_loaded_size(size_bytes: int) -> None:
    if size_bytes > MAX_LOADED_BYTES:
        raise InputError(
            f"its arrays are larger than the limit of {MAX_LOADED_BYTES >> 20} MiB for a file that is loaded whole;"
            " save the samples with numpy.save, or with MATLAB's save -v7.3"
        )


def _load_numeric_members(archive: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    for key in archive.files:
        try:
            member = archive[key]
        except ValueError as error:
            if "allow_pickle" not in str(error):  # pickled metadata beside the samples is skipped
                raise
        else:
            if isinstance(member, np.ndarray):
                yield key, member


def _flatten_structs(struct: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
    for key, value in struct.items():
        if isinstance(value, dict):
            yield from _flatten_structs(value, f"{prefix}{key}.")
        elif isinstance(value, np.ndarray | int | float) and not key.startswith("__"):
            yield prefix + key, np.asarray(value)


def _open_variables(
    name: str, path: Path, variables: Mapping[str, NDArray[Any]], overrides: RecordingFormat, variable: str | None
) -> Recording:
    keys = _select_variables(variables, variable)
    values = _to_iq_values(_combine_components([variables[key] for key in keys]), overrides)
    return _assemble_array(name, path, _create_array_dataset(values), values.dtype, variables, overrides)


def _open_hdf5_mat(name: str, path: Path, overrides: RecordingFormat, variable: str | None) -> Recording:
    """Open a MATLAB v7.3 file, which is HDF5 and is read in blocks."""
    import h5py

    path = path.absolute()
    variables: dict[str, Any] = {}

    def add_variable(key: str, item: Any) -> None:
        # External and virtual datasets would read other files; keys that start with # are internal to MATLAB.
        is_local_array = isinstance(item, h5py.Dataset) and item.shape and not (item.external or item.is_virtual)
        if is_local_array and not key.startswith("#"):
            variables[key.replace("/", ".")] = item

    def read_values(items: list[Any], start: int, end: int) -> NDArray[Any]:
        sample_axis = int(np.argmax(items[0].shape))
        slices = [
            np.moveaxis(item[(slice(None),) * sample_axis + (slice(start, end),)], sample_axis, 0) for item in items
        ]
        rows = _combine_components(slices)
        return as_iq_values(_view_fields(rows.reshape(len(rows), -1) if rows.size > len(rows) else rows.ravel()))

    with h5py.File(path, "r") as file:
        file.visititems(add_variable)
        items = [variables[key] for key in _select_variables(variables, variable)]
        if items[0].size > 2 * max(items[0].shape):
            raise InputError(f"the samples must be a vector or two columns, not shape {items[0].shape[::-1]}")
        item_names = [item.name for item in items]
        dtype = read_values(items, 0, _MIN_SAMPLE_COUNT).dtype

        @contextmanager
        def open_reader() -> Iterator[ReadBytes]:
            with _translate_parse_errors("MATLAB"), h5py.File(path, "r") as reopened_file:
                reopened_items = [reopened_file[item_name] for item_name in item_names]
                yield _create_byte_reader(lambda start, end: read_values(reopened_items, start, end), dtype)

        dataset = Dataset(max(items[0].shape) * 2 * dtype.itemsize, open_reader)
        return _assemble_array(name, path, dataset, dtype, variables, overrides)


def _select_variables(variables: Mapping[str, Any], variable: str | None) -> list[str]:
    """Return the name of the variable that holds the samples, or the names of I and Q."""
    arrays = {key: array for key, array in variables.items() if array.size >= _MIN_SAMPLE_COUNT}
    listing = ", ".join(f"{key:.40}" for key in list(arrays)[:10]) or "none"
    if variable is not None:
        if variable not in arrays:
            raise InputError(f"--variable {variable!r:.40} is not among its arrays: {listing}")
        return [variable]
    candidates = [key for key, array in arrays.items() if array.dtype.kind == "c" or _has_two_fields(array.dtype)]
    components = _find_component_names(arrays)
    if not candidates and components and arrays[components[0]].shape == arrays[components[1]].shape:
        return components
    candidates = candidates or list(arrays)
    if not candidates:
        raise InputError(f"it holds no numeric array of at least {_MIN_SAMPLE_COUNT} samples")
    if len(candidates) > 1:
        raise InputError(f"it holds several arrays ({listing}); select the samples with --variable")
    return candidates


def _find_component_names(names: Collection[str]) -> list[str]:
    """Return the names of I and Q in that order, if there is exactly one such pair, otherwise an empty list."""
    for pair in _COMPONENT_NAMES:
        matches = [[name for name in names if name.rpartition(".")[2].lower() == component] for component in pair]
        if all(len(match) == 1 for match in matches):
            return [match[0] for match in matches]
    return []


def _combine_components(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.stack([array.squeeze() for array in arrays], axis=-1).reshape(-1, 2)


def _has_two_fields(dtype: np.dtype[Any]) -> bool:
    return len(dtype.names or ()) == 2 and dtype[0] == dtype[1] and dtype.itemsize == 2 * dtype[0].itemsize


def _view_fields(array: NDArray[Any]) -> NDArray[Any]:
    """View records of a real and an imaginary field as two columns."""
    if array.ndim != 1 or not _has_two_fields(array.dtype):
        return array
    field_names = array.dtype.names or ()
    columns = array[:, np.newaxis].view(array.dtype[0])
    return columns[:, ::-1] if _find_component_names(field_names) == [*reversed(field_names)] else columns


def _to_iq_values(array: NDArray[Any], overrides: RecordingFormat) -> NDArray[Any]:
    array = _view_fields(np.asarray(array).squeeze())
    if array.ndim == 1 and overrides.datatype and overrides.datatype.dtype == array.dtype and len(array) % 2 == 0:
        return as_iq_values(array.reshape(-1, 2))  # --datatype says that this real vector is interleaved I and Q
    if array.ndim == 1 and array.size and array.dtype.kind in "fiu":
        raise InputError(
            "the samples are real-valued; if the vector is interleaved I and Q, give its type in --datatype"
        )
    return as_iq_values(array.T if array.ndim == 2 and len(array) == 2 and array.dtype.kind != "c" else array)


def _create_byte_reader(read_values: _ReadValues, dtype: np.dtype[Any]) -> ReadBytes:
    sample_bytes = 2 * dtype.itemsize

    def read_bytes(offset: int, size: int) -> ByteArray:
        values = read_values(offset // sample_bytes, (offset + size) // sample_bytes)
        return np.array(values, dtype, order="C").view(np.uint8).reshape(-1)

    return read_bytes


def _create_array_dataset(values: NDArray[Any]) -> Dataset:
    read_bytes = _create_byte_reader(lambda start, end: values[start:end], values.dtype)
    return Dataset(values.nbytes, lambda: nullcontext(read_bytes))


def _assemble_array(
    name: str,
    path: Path,
    dataset: Dataset,
    dtype: np.dtype[Any],
    variables: Mapping[str, Any],
    overrides: RecordingFormat,
) -> Recording:
    name_format = parse_raw_name(path)
    header = replace(
        name_format,
        datatype=Datatype(dtype.kind, 8 * dtype.itemsize, dtype.str[0] == ">"),
        sample_rate_hz=_find_setting_hz(variables, _SAMPLE_RATE_NAMES) or name_format.sample_rate_hz,
        center_hz=_find_setting_hz(variables, _CENTER_NAMES) or name_format.center_hz,
    )
    _reject_time_column(dataset, dtype)
    return assemble_with_header(name, dataset, header, overrides)


def _reject_time_column(dataset: Dataset, dtype: np.dtype[Any]) -> None:
    """Raise InputError if a column rises throughout the first rows, as in an oscilloscope's time and voltage."""
    size_bytes = _TIME_CHECK_ROW_COUNT * 2 * dtype.itemsize
    if dataset.size_bytes < size_bytes:
        return
    with dataset.open() as read:
        rows = read(0, size_bytes).view(dtype).reshape(-1, 2)
    rising_fractions = (rows[1:] > rows[:-1]).mean(axis=0)
    # A very slow tone also rises throughout, but its other column is then nearly monotonic too.
    if rising_fractions.max() == 1 and 0.1 < rising_fractions.min() < 0.9:
        raise InputError(
            f"column {rising_fractions.argmax() + 1} rises in every row, as a time or index does; I and Q are needed"
        )


def _find_setting_hz(variables: Mapping[str, Any], names: tuple[str, ...]) -> float | None:
    """Return the value of the scalars with these names, if they agree and can only be in hertz."""
    values_hz = {
        float(np.asarray(array).item())
        for key, array in variables.items()
        if key.rpartition(".")[2].replace("_", "").lower() in names and array.size == 1 and array.dtype.kind in "fiu"
    }
    return values_hz.pop() if len(values_hz) == 1 and _MIN_SETTING_HZ <= min(values_hz) < math.inf else None


if __name__ == "__main__":
    try:
        _convert_mat_to_npz(sys.argv[1], sys.stdout.buffer)
    except InputError as error:
        sys.exit(str(error))
