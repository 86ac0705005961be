"""Plausibility checks on a few short reads of a recording: sample type, real-valued data, NaN and scale.

Each sample type test detects a signature of one specific misinterpretation, which clipping, silence, a DC offset or a
constant envelope does not produce. If the evidence is ambiguous, the declared type is accepted.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radioscape.errors import InputError
from radioscape.spectrum.recording.code_length import PACKED, find_shorter_encoding
from radioscape.spectrum.recording.containers import HEAD_BYTES, reject_container
from radioscape.spectrum.recording.storage import Datatype, SampleLayout, compute_float32_gain

Values = NDArray[Any]

PROBE_SAMPLES = 2048  # consecutive samples in each read that is checked
_PROBE_COUNT = 16
PROBED_SAMPLE_COUNT = PROBE_SAMPLES * _PROBE_COUNT
MAX_COMPRESSED_PROBE_BYTES = 8 << 20  # seeking further requires decompressing all preceding data
_SCALE_CHECK_BYTES = 2 << 20  # takes about 1 ms
_MAX_NORMALIZED_PEAK = 4.0  # OFDM that is generated with unit power peaks near 3
_CONFIRMATION_SAMPLES = 1 << 25  # read to confirm that all samples are NaN or real-valued
_MAX_KEYED_LEVELS = 8
_ALL_NAN_MESSAGE = "the samples are all NaN (not a number) or infinite"
_MIN_VALUES = 64
_UNIFORM_HISTOGRAM = np.full(16, 1 / 16)
_PLAUSIBLE_RANGE_BY_ITEMSIZE = {4: (1e-30, 1e18), 8: (1e-250, 1e250)}


def detect_type_mismatch(values: Values) -> str:
    """Describe the likely sample type of `values`, of shape (count, 2), or return "" if their dtype is plausible."""
    values = np.ascontiguousarray(values)
    with np.errstate(all="ignore"):
        if values.dtype.kind == "f":
            return _detect_float_mismatch(values)
        return _detect_integer_mismatch(values)


def _compute_fraction(mask: Values) -> float:
    return int(np.count_nonzero(mask)) / mask.size


def _detect_float_mismatch(values: Values) -> str:
    if _has_extreme_exponents(values):
        return _detect_float_type(values) or "integers, or floats of another width or byte order"
    if values.itemsize == 8 and _are_pairs_of_float32(values):
        return "32-bit floats"
    return ""


def _detect_integer_mismatch(values: Values) -> str:
    if float_type := _detect_float_type(values):
        return float_type
    if _has_three_byte_period(values):
        return PACKED
    is_upscaled = values.itemsize == 2 and all(map(_is_upscaled_from_8_bits, values.T))
    if values.itemsize > 1 and not is_upscaled and (bits := _find_narrower_integer_bits(values)):
        return f"{bits}-bit integers"
    if _wraps_at_full_scale(values):
        return "signed integers" if values.dtype.kind == "u" else "unsigned integers"
    if is_upscaled:
        return ""
    if values.itemsize == 2 and _is_byte_swapped(values):
        return "the other byte order"
    if values.itemsize < 4 and _are_halves_of_wider_integers(values):
        return f"{16 * values.itemsize}-bit integers"
    return find_shorter_encoding(values) if values.itemsize == 2 else ""


def _has_extreme_exponents(values: Values) -> bool:
    """Test for exponents at the limits of the range. Tiny values alone may be the tail of a filter's response."""
    magnitudes = np.abs(values[values != 0])
    finite = magnitudes[np.isfinite(magnitudes)]
    if len(finite) < _MIN_VALUES // 4:
        return False
    min_magnitude, max_magnitude = _PLAUSIBLE_RANGE_BY_ITEMSIZE[values.itemsize]
    tiny_fraction = _compute_fraction(finite < min_magnitude)
    # Small negative integers read as NaN, and small positive ones as tiny.
    return bool(
        _compute_fraction(finite > max_magnitude) > 0.01
        or tiny_fraction > (0.5 if len(finite) < 0.95 * len(magnitudes) else 0.999)
    )


def _are_pairs_of_float32(values: Values) -> bool:
    """Test whether the low 32 bits, which are only mantissa in a float64, are floats similar to the high 32 bits."""
    halves = np.abs(values.view(f"{values.dtype.str[0]}f4"))
    high, low = (halves[:, 0::2], halves[:, 1::2])[:: 1 if values.dtype.str[0] == ">" else -1]
    # Rounded, so that a clean signal's few levels and their rounding errors do not count as many values.
    high = high[high > 0]
    low_octaves = np.unique(np.log2(low[low > 0]).round(2))
    if len(low_octaves) < 4 or len(high) == 0:
        return False
    return bool(_compute_fraction(np.abs(low_octaves - np.log2(np.median(high))) < 16) > 0.8)


def _detect_float_type(values: Values) -> str:
    """Return the name of the float type in which the bytes of `values` are plausible samples, or an empty string."""
    data = values.view(np.uint8).reshape(-1)
    data = data[: len(data) // 8 * 8]
    for byte_order, order_name in (("<", ""), (">", "big-endian ")):
        for float_bytes in (8, 4):
            floats = data.view(f"{byte_order}f{float_bytes}")
            head = floats[: len(floats) // 8]  # usually contains enough atypical values to exit early
            if np.count_nonzero((head != 0) & ~_is_typical_magnitude(head)) > 0.06 * len(floats):
                continue
            floats = floats[floats != 0].astype(f"f{float_bytes}")
            typical = floats[_is_typical_magnitude(floats)]
            if (
                len(typical) < max(4 * _MIN_VALUES, 0.95 * len(floats))
                or not 0.1 < _compute_fraction(typical < 0) < 0.9
            ):
                continue
            # Keyed integers near half scale also decode to typical floats, so more evidence is required. Random low
            # bits would be the entire I component of a narrow integer type, but are normal in a wide one.
            mantissas = (typical.view(f"u{float_bytes}") >> (0 if float_bytes == 4 else 29)).astype(np.uint16)
            is_random = not _is_far_from_uniform(mantissas) and (
                values.itemsize < 4 or _has_flat_density_near_zero(typical)
            )
            if is_random or _is_uniformly_quantized(typical):
                return f"{order_name}{8 * float_bytes}-bit floats"
    return ""


def _is_typical_magnitude(floats: Values) -> Values:
    magnitudes = np.abs(floats)
    return (magnitudes > 1e-12) & (magnitudes < 1e10)


def _is_uniformly_quantized(floats: Values) -> bool:
    """Test whether `floats` are multiples of one step, as scaled converter levels are."""
    gaps = np.diff(np.unique(floats).astype(np.float64))
    if len(gaps) < 8:
        return False
    steps = gaps / gaps.min()
    return bool(steps.sum() < 2**17 and _compute_fraction(np.abs(steps - np.rint(steps)) < 0.05) > 0.95)


def _has_flat_density_near_zero(floats: Values) -> bool:
    """Test whether each lower octave of magnitude holds half as many values, as for a signal's density near zero."""
    magnitudes = np.abs(floats)
    quartile = np.quantile(magnitudes, 0.25)
    return all(0.5 < _compute_fraction(magnitudes < quartile / ratio) * 4 * ratio < 2 for ratio in (2, 8, 32))


def _normalize_integers(values: Values) -> Values:
    """Return integer `values` scaled to floats from -1 to 1."""
    full_scale = 2.0 ** (8 * values.itemsize - 1)
    normalized_values: Values = (values + 0.5) / full_scale - (values.dtype.kind == "u")
    return normalized_values


def _wraps_at_full_scale(values: Values) -> bool:
    """Test for wrong signedness, which moves values near zero to just inside both rails."""
    extremes = np.array([values.min(), values.max()], values.dtype)
    if np.abs(_normalize_integers(extremes)).max() < 0.97:  # the common case
        return False
    normalized_values = _normalize_integers(values)
    radii = np.hypot(normalized_values[:, 0], normalized_values[:, 1])
    if _compute_fraction(radii > 1.05) < 0.01:  # a constant envelope also nears the rails, but not in I and Q at once
        return False
    if _compute_fraction(radii < 0.012) > 0.2:  # silence at the declared type's zero
        return False
    step = 2.0 ** (1 - 8 * values.itemsize)
    # A DC offset may confine I or Q to one rail.
    return any(_crosses_rails(component, step) for component in normalized_values.T) and all(
        map(_is_concentrated_at_rails, normalized_values.T)
    )


def _crosses_rails(component: Values, step: float) -> bool:
    top_rail_count = int(np.sum(component > 1 - step))
    is_clipped = top_rail_count > 20 * (np.sum(component > 1 - 3 * step) - top_rail_count) + 5
    return bool(
        min(_compute_fraction(component > 0.97), _compute_fraction(component < -0.97)) > 0.002 and not is_clipped
    )


def _is_concentrated_at_rails(component: Values) -> bool:
    # Clipping accumulates at the rails and silence at zero, so both are excluded.
    interior_magnitudes = np.abs(component[(component > component.min()) & (component < component.max())])
    near_rail_count = np.sum(interior_magnitudes > 0.9)
    near_zero_count = np.sum((interior_magnitudes > 0.012) & (interior_magnitudes < 0.112))
    # The density of wrapped values decreases away from the rails, whereas a keyed signal has further modes.
    fractions = np.histogram(1 - np.abs(component), 5, (0, 0.9))[0] / len(component)
    has_secondary_modes = np.max(fractions - np.minimum.accumulate(fractions)) > 0.15
    return bool(
        near_rail_count >= _MIN_VALUES // 2 and near_rail_count > 5 * near_zero_count + 20 and not has_secondary_modes
    )


def _is_upscaled_from_8_bits(component: Values) -> bool:
    """Test for a signal in the high byte and a slow offset in the low byte, as scaling and DC removal leave."""
    component = component.astype(np.int16)
    high = component >> 8
    low_differences = np.diff(component).astype(np.int8).astype(np.int16)
    high_distances = np.abs(np.diff(high))
    # The true low byte of a strong signal wraps around, which a true high byte does not.
    if np.abs(low_differences).mean() >= 0.5 * high_distances.mean() or _compute_fraction(high_distances > 160) > 0.01:
        return False
    # In byte-swapped samples, the low byte is the true high byte, so it takes a carry at each small sign change.
    is_small = np.abs(high) < 32
    directions = np.diff((high >= 0).astype(np.int8)) * (is_small[1:] & is_small[:-1])
    carries = (low_differences * directions)[directions != 0]
    return len(carries) >= 8 and _compute_fraction(carries == 1) < 0.25


def _is_byte_swapped(values: Values) -> bool:
    low_bytes = values.astype(np.uint8)
    if low_bytes.min() == low_bytes.max():  # left-justified samples of fewer bits
        return False
    if _spans_integer_range(values):
        active = values[values != 0]
        if _is_uniform(active) and _is_far_from_uniform(active.byteswap()) and len(np.unique(low_bytes)) > 64:
            return True
    return all(map(_is_narrower_when_swapped, values.T))  # I and Q separately, since their DC offsets differ


def _is_narrower_when_swapped(component: Values) -> bool:
    """Test whether the byte-swapped distinct values form one narrow mode, as those of a weak signal do."""
    sorted_values = np.sort(component)  # several times faster than np.unique
    distinct = sorted_values[np.append(True, sorted_values[1:] != sorted_values[:-1])].astype(component.dtype)
    if len(distinct) < _MIN_VALUES // 2:
        return False
    swapped_values = _normalize_integers(distinct.byteswap())
    swapped_std = swapped_values.std()
    if (
        swapped_std >= _normalize_integers(distinct).std() / 4
        or _compute_fraction(np.abs(swapped_values - swapped_values.mean()) < swapped_std / 2) <= 0.2
    ):
        return False
    # 8-bit samples scaled by nearly 256 are also narrower when swapped, but then span more quantization steps.
    return _count_quantization_steps(distinct.byteswap()) < 1.2 * _count_quantization_steps(distinct)


def _count_quantization_steps(levels: Values) -> float:
    """Return the standard deviation of these distinct integers, in units of their smallest difference."""
    return float(levels.std() / np.diff(np.sort(levels).astype(np.int32)).min())


def _are_halves_of_wider_integers(values: Values) -> bool:
    """Test whether I is the low half of a wider integer: Q is then its sign extension, or I is nearly uniform."""
    low, high = np.ascontiguousarray(values.T)
    is_active = (low | high) != 0
    low = low[is_active]
    high = high[is_active]
    if len(low) < _MIN_VALUES:
        return False
    signed_low, signed_high = (half.astype(f"i{values.itemsize}") for half in (low, high))
    is_negative = signed_low < 0
    if (
        0.1 < _compute_fraction(is_negative) < 0.9
        and _compute_fraction(signed_high == -is_negative.astype(np.int8)) > 0.95
    ):
        return len(np.unique(low)) > 8
    return _is_uniform(low) and _is_far_from_uniform(high)


def _find_narrower_integer_bits(values: Values) -> int:
    """Return the width of the narrower I and Q that each of these integers holds, or 0."""
    byte_order = values.dtype.str[0]
    words = values.reshape(-1, 1).view(f"{byte_order}i2")
    if all(map(_are_halves_iq_samples, words.T)):
        return 8
    return 16 if values.itemsize == 4 and _are_halves_iq_samples(values.reshape(-1)) else 0


def _are_halves_iq_samples(words: Values) -> bool:
    half_type = np.dtype(f"i{words.itemsize // 2}")
    half_bits = 8 * half_type.itemsize
    low = words.astype(half_type)
    high = (words >> half_bits).astype(half_type)
    # Neither a weak signal, whose high half is the sign of its low half, nor clipping indicates the width.
    mask = (high != low >> (half_bits - 1)) & (words != words.min()) & (words != words.max())
    low = low[mask]
    high = high[mask]
    if len(low) < 4 * _MIN_VALUES or _compute_distance(_compute_histogram(low), _UNIFORM_HISTOGRAM) < 0.15:
        return False
    # True samples with few levels, such as keyed or rescaled ones, fill the two halves differently.
    low_count = len(np.unique(low))
    high_count = len(np.unique(high))
    is_rescaled = half_bits == 8 and not (np.diff(np.unique(words[mask]).astype(np.int64)) == 1).any()
    if is_rescaled or not 0.6 < low_count / high_count < 1.67:
        return False
    sign_bit = np.iinfo(half_type).min
    return _are_iq_components(low, high) or _are_iq_components(low ^ sign_bit, high ^ sign_bit)


def _are_iq_components(low: Values, high: Values) -> bool:
    """Test for equal power, a small mean and low correlation, which I and Q have and the halves of an integer lack."""
    components = np.array([low, high], np.float64)
    deviations = components.std(axis=1)
    max_offset = np.iinfo(low.dtype).max / 8  # a receiver's DC offset
    if deviations.max() >= 1.5 * deviations.min() or np.abs(components.mean(axis=1)).max() > max_offset:
        return False
    spreads = np.quantile(np.abs(components - np.median(components, axis=1, keepdims=True)), (0.25, 0.5, 0.75), axis=1)
    if (spreads.max(axis=1) > 1.5 * spreads.min(axis=1) + 2).any():  # as for weak noise between strong bursts
        return False
    if abs(np.asarray(np.corrcoef(components))[0, 1]) > 0.5:
        return False
    histograms = [
        _compute_histogram(np.rint(row - row.mean()).astype(np.int64).astype(low.dtype)) for row in components
    ]
    if _compute_distance(*histograms) > 0.6 * _compute_distance(histograms[0], _UNIFORM_HISTOGRAM):
        return False
    # Wider integers with only a few levels, as in keying or a periodic tone, can pass the tests above by chance.
    step = max(deviations.mean() / 8, 1)
    cells = np.floor(components / step).astype(np.int64)
    level_counts = [len(np.unique(component)) for component in cells]
    cell_count = len(np.unique(cells[0] << 32 ^ cells[1] & 0xFFFF_FFFF))
    return bool(min(level_counts) >= max(3, 2.5 * deviations.mean() / step) and cell_count >= 2 * max(level_counts))


def _has_three_byte_period(values: Values) -> bool:
    """Test whether bytes 3 apart share a distribution and adjacent bytes do not. No readable type has that period."""
    matches = []
    for start in range(0, len(values), 4 * PROBE_SAMPLES):  # each probe has its own alignment
        data = values[start : start + PROBE_SAMPLES].view(np.uint8).reshape(-1)
        if np.count_nonzero(data) < 24 * _MIN_VALUES:
            continue
        lanes = [_compute_histogram(data[offset::6]) for offset in range(6)]
        adjacent_distance = max(_compute_distance(lanes[offset], lanes[offset + 1]) for offset in range(3))
        period_distance = max(_compute_distance(lanes[offset], lanes[offset + 3]) for offset in range(3))
        has_noise_bits = max(map(np.count_nonzero, lanes)) == 16  # a tone at a third of the rate has none
        matches.append(has_noise_bits and adjacent_distance > max(0.2, 3 * period_distance))
    return 2 * sum(matches) > len(matches)


def _compute_histogram(values: Values) -> Values:
    """Return the fraction of the integers in each sixteenth of their type's range."""
    return np.bincount((values >> (8 * values.itemsize - 4)).astype(np.uint8) & 15, minlength=16) / len(values)


def _compute_distance(histogram: Values, other: Values) -> float:
    """Return the total variation distance: 0 for equal distributions, 1 for disjoint ones."""
    return float(np.abs(histogram - other).sum() / 2)


def _compute_range_density(values: Values) -> Values:
    """Return the density of `values` in each eighth of the integer range, relative to a uniform distribution."""
    fractions: Values = np.bincount((values >> (8 * values.itemsize - 3)).astype(np.uint8) & 7, minlength=8) * 8
    return fractions / max(len(values), 1)


def _spans_integer_range(values: Values) -> bool:
    return int(values.max()) - int(values.min()) > 6 << 8 * values.itemsize - 3


def _is_uniform(values: Values) -> bool:
    is_wide = len(values) >= 8 * _MIN_VALUES and _spans_integer_range(values)
    return is_wide and bool(np.abs(_compute_range_density(values) - 1).max() < 0.3)


def _is_far_from_uniform(values: Values) -> bool:
    return bool(np.abs(_compute_range_density(values) - 1).max() > 0.7)


def check_samples(layout: SampleLayout) -> tuple[float, tuple[str, ...]]:
    """Reject samples that cannot be I/Q of their declared type. Return the gain that float64 needs, and warnings."""
    values = _read_probes(layout)
    _check_type(values, layout.datatype)
    # The probes may have missed every burst, so a suspected fault is confirmed on the leading blocks.
    if _is_all_nan(values) and all(map(_is_all_nan, _iter_leading_blocks(layout))):
        raise InputError(_ALL_NAN_MESSAGE)
    reason = _detect_real_valued(values)
    if reason and all(
        reason in _find_degenerate_components(block, values[0]) for block in _iter_leading_blocks(layout)
    ):
        raise InputError(_format_real_valued_error(reason))
    if layout.datatype.kind != "f":
        return 1.0, ()
    gain = 1.0
    if layout.datatype.bits == 64:
        if not values.any():
            values = next((block for block in _iter_leading_blocks(layout) if block.any()), values)
        gain = compute_float32_gain(values)
    return gain, check_scale(values, gain) or check_scale(_read_leading_values(layout), gain)


def _read_leading_values(layout: SampleLayout) -> NDArray[Any]:
    """Read the first samples without gaps, since the probes can miss every short burst."""
    span = layout.spans[0]
    with layout.dataset.open() as read_bytes:
        return layout.read_values(read_bytes, span, 0, min(span.sample_count, _SCALE_CHECK_BYTES // layout.frame_bytes))


def check_leading_samples(values: NDArray[Any], datatype: Datatype) -> tuple[float, tuple[str, ...]]:
    """Apply the checks of `check_samples` to `values`, the first samples of a pipe."""
    values = values[:PROBED_SAMPLE_COUNT]
    _check_type(values, datatype)
    if _is_all_nan(values):
        raise InputError(_ALL_NAN_MESSAGE)
    if reason := _detect_real_valued(values):
        raise InputError(_format_real_valued_error(reason))
    gain = compute_float32_gain(values) if datatype.bits == 64 else 1.0
    return gain, check_scale(values, gain)


def check_scale(values: NDArray[Any], gain: float) -> tuple[str, ...]:
    """Return a warning if floats are not at full scale 1, so that their power in dBFS is only relative."""
    if gain != 1:
        return (f"the samples are multiplied by {gain:.3g} to fit 32-bit floats, so power is relative",)
    if values.dtype.kind != "f":
        return ()
    peak = float(max(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None)))
    if not _MAX_NORMALIZED_PEAK < peak < np.inf:  # NaN and infinity have their own errors
        return ()
    return (
        f"the scale is unknown: float samples reach {peak:.4g} where full scale is 1, as ADC counts do,"
        " so power in dBFS is only relative",
    )


def _read_probes(layout: SampleLayout) -> NDArray[Any]:
    end_sample = layout.sample_count
    if layout.dataset.path is None:
        end_sample = min(end_sample, MAX_COMPRESSED_PROBE_BYTES // layout.frame_bytes)
    step = max((end_sample - PROBE_SAMPLES) // (_PROBE_COUNT - 1), PROBE_SAMPLES)
    probes = []
    with layout.dataset.open() as read_bytes:
        for start in range(0, end_sample, step):
            span = layout.spans[bisect_right(layout.spans, start, key=lambda span: span.start_sample) - 1]
            sample_count = min(PROBE_SAMPLES, span.start_sample + span.sample_count - start, end_sample - start)
            probes.append(layout.read_values(read_bytes, span, start, sample_count))
    return np.concatenate(probes, dtype=probes[0].dtype)


def _iter_leading_blocks(layout: SampleLayout) -> Iterator[NDArray[Any]]:
    with layout.dataset.open() as read_bytes:
        for span, start, sample_count in layout.iter_block_ranges():
            if start >= _CONFIRMATION_SAMPLES:
                return
            yield layout.read_values(read_bytes, span, start, sample_count)


def _check_type(values: NDArray[Any], datatype: Datatype) -> None:
    reject_container(values[: HEAD_BYTES // datatype.sample_bytes].tobytes())
    # The three bytes of a WAV sample are padded to four, which would look like another type.
    if datatype.bits != 24 and (likely_type := detect_type_mismatch(values)):
        raise InputError(
            f"the samples are implausible for {datatype.name}: they look like {likely_type}; give the right --datatype"
        )


def _is_all_nan(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "f" and not (np.isfinite(values[:, 0]) & np.isfinite(values[:, 1])).any()


def _detect_real_valued(values: NDArray[Any]) -> str:
    reasons = _find_degenerate_components(values, values[0])
    # Silence, noise-free keying or pulses, and a quiet receiver's quantization can all leave one component constant.
    if not reasons or len(np.unique(values)) <= _MAX_KEYED_LEVELS or np.mean((values[1:] == values[:-1]).all(1)) > 0.5:
        return ""
    return reasons[0]


def _find_degenerate_components(values: NDArray[Any], first_sample: NDArray[Any]) -> list[str]:
    """Return a description of each way in which `values` are real-valued."""
    zero = 2 ** (8 * values.itemsize - 1) if values.dtype.kind == "u" else 0
    zeros = (zero - 1, zero) if zero else (0,)
    conditions = {
        "Q is always zero": first_sample[1] in zeros and (values[:, 1] == first_sample[1]).all(),
        "I is always zero": first_sample[0] in zeros and (values[:, 0] == first_sample[0]).all(),
        "Q always equals I": (values[:, 0] == values[:, 1]).all(),
    }
    return [reason for reason, is_met in conditions.items() if is_met]


def _format_real_valued_error(reason: str) -> str:
    return f"the samples are real-valued ({reason}); complex I/Q samples are needed"
