"""LTE (3GPP TS 36.211) and 5G NR (3GPP TS 38.211) signals.

The LTE downlink is FDD or TDD; an idle cell transmits little except reference symbols. The LTE uplink has the shared,
control, sounding and random-access channels of a few nearby handsets. The NR downlink is below 6 GHz; unlike in LTE, an
idle cell transmits nothing between its synchronization blocks.
"""

from dataclasses import dataclass

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from radioscape.spectrum.simulator.interferers.baseband import (
    SUBCARRIERS_PER_BLOCK,
    SYMBOLS_PER_SLOT,
    CellularCarrier,
    generate_zadoff_chu,
)
from radioscape.spectrum.simulator.interferers.observation import build_waveform, find_runs
from radioscape.spectrum.simulator.modulation import Samples
from radioscape.spectrum.simulator.waveform import (
    Region,
    Waveform,
    generate_qpsk,
    sample_choice,
    sample_gain,
    sample_log_uniform,
)

AmplitudeGrid = NDArray[np.float32]

# By channel width in MHz: resource blocks, FFT size, and resource blocks per allocation group.
LTE_CHANNELS = {
    1.4: (6, 128, 1),
    3: (15, 256, 2),
    5: (25, 384, 2),
    10: (50, 768, 3),
    15: (75, 1024, 4),
    20: (100, 1536, 4),
}
_LTE_FDD_PATTERN = "DDDDDDDDDD"
_LTE_TDD_PATTERNS = ("DSUUUDSUUU", "DSUUDDSUUD", "DSUDDDSUDD", "DSUUUDDDDD", "DSUUDDDDDD", "DSUDDDDDDD", "DSUUUDSUUD")
_SPECIAL_DOWNLINK_SYMBOLS = (3, 3, 6, 9, 9, 10, 10, 11, 12)
_PRIMARY_SYNC_ROOTS = (25, 29, 34)
# For antenna ports 0 to 3: each reference symbol, and its subcarrier offset within six.
_REFERENCE_POSITIONS = (
    ((0, 0), (4, 3), (7, 0), (11, 3)),
    ((0, 3), (4, 0), (7, 3), (11, 0)),
    ((1, 0), (8, 3)),
    ((1, 3), (8, 0)),
)
# Uplink grant sizes: the size of the spreading DFT must have no prime factor above 5.
_GRANT_BLOCK_COUNTS = tuple(block_count for block_count in range(1, 101) if 30**7 % block_count == 0)
_DEMODULATION_REFERENCE_SYMBOLS = [3, 10]
_PREAMBLE_LENGTH = 839
_PREAMBLE_SPACING_HZ = 1250.0
_PREAMBLE_PREFIX_S = 103.125e-6

# Channel width in MHz, subcarrier spacing in kHz, resource blocks, FFT size, and sampling weight.
_NR_CHANNELS = (
    (5, 15, 25, 384, 3),
    (10, 15, 52, 768, 4),
    (15, 15, 79, 1152, 3),
    (20, 15, 106, 1536, 4),
    (40, 15, 216, 3072, 0.5),
    (10, 30, 24, 384, 2),
    (15, 30, 38, 512, 1),
    (20, 30, 51, 768, 5),
    (30, 30, 78, 1024, 1),
    (40, 30, 106, 1536, 3),
    (50, 30, 133, 1792, 0.5),
    (60, 30, 162, 2048, 0.5),
    (80, 30, 217, 2816, 0.4),
    (100, 30, 273, 3456, 0.8),
)
_NR_TDD_PATTERNS = ("DDDSU", "DDDDDDDSUU", "DDDSUDDSUU", "DDDSUUDDDD", "DDSU")
_NR_SYNC_PERIOD_S = 20e-3
_NR_SYNC_SUBCARRIERS = 240


@dataclass(frozen=True)
class _Cell:
    cell_id: int
    pattern: str
    special_symbol_count: int
    reference_gains: tuple[float, ...]  # one for each antenna port
    sync_gain: float
    load: float
    blocks_per_group: int

    def count_downlink_symbols(self, subframe: int) -> int:
        return {"D": SYMBOLS_PER_SLOT, "S": self.special_symbol_count, "U": 0}[self.pattern[subframe]]


def generate_lte_carrier(rng: np.random.Generator, duration_s: float) -> tuple[float, CellularCarrier]:
    """Return a random channel width in MHz, weighted by its approximate use in networks, and its carrier."""
    channel_mhz = sample_choice(rng, tuple(LTE_CHANNELS), (1.5, 1.5, 3, 4, 3, 8))
    block_count, fft_size, _ = LTE_CHANNELS[channel_mhz]
    return channel_mhz, CellularCarrier(block_count, 15e3, fft_size, duration_s, rng.uniform(0, 1e-3))


def generate_lte_downlink(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return an LTE downlink carrier with one to three co-channel cells."""
    channel_mhz, carrier = generate_lte_carrier(rng, duration_s)
    pattern = sample_choice(rng, _LTE_TDD_PATTERNS, (1, 3, 6, 1, 1, 1, 1)) if rng.random() < 0.45 else _LTE_FDD_PATTERN
    special_symbol_count = sample_choice(rng, _SPECIAL_DOWNLINK_SYMBOLS)
    subframes = ((rng.integers(10) + np.arange(carrier.slot_count)) % 10).tolist()
    cells = [
        _generate_cell(rng, pattern, special_symbol_count, LTE_CHANNELS[channel_mhz][2])
        for _ in range(sample_choice(rng, (1, 2, 3), (7, 2, 1)))
    ]
    grid = _generate_cell_grid(rng, cells[0], carrier, subframes)
    for neighbor_cell in cells[1:]:
        # TDD cells must have synchronized frame timing; FDD cells need not.
        delay_symbols = (
            sample_choice(rng, (0, int(rng.integers(SYMBOLS_PER_SLOT)))) if pattern == _LTE_FDD_PATTERN else 0
        )
        neighbor_grid = _generate_cell_grid(rng, neighbor_cell, carrier, subframes) * np.float32(
            sample_gain(rng, -20, -2)
        )
        grid += np.roll(neighbor_grid, delay_symbols * carrier.subcarrier_count)

    is_downlink = np.concatenate(
        [np.arange(SYMBOLS_PER_SLOT) < cells[0].count_downlink_symbols(subframe) for subframe in subframes]
    )
    regions = [
        carrier.compute_region(first_symbol, end_symbol, 0, carrier.subcarrier_count)
        for first_symbol, end_symbol in find_runs(is_downlink)
    ]
    duplex = "FDD" if pattern == _LTE_FDD_PATTERN else f"TDD {pattern}"
    detail = f"LTE {channel_mhz} MHz {duplex}, load {cells[0].load:.0%}"
    return build_waveform(
        carrier.modulate_grid(grid, skip_dc=True), carrier.sample_rate_hz, detail, carrier.width_hz, regions
    )


def _generate_cell(rng: np.random.Generator, pattern: str, special_symbol_count: int, blocks_per_group: int) -> _Cell:
    reference_boost = sample_gain(rng, 0, 5)
    return _Cell(
        cell_id=int(rng.integers(504)),
        pattern=pattern,
        special_symbol_count=special_symbol_count,
        reference_gains=tuple(
            reference_boost * sample_gain(rng, -5, 0) for _ in range(sample_choice(rng, (1, 2, 4), (2, 6, 2)))
        ),
        sync_gain=sample_gain(rng, -3, 4),
        load=sample_choice(rng, (0.0, sample_log_uniform(rng, 0.02, 0.3), rng.uniform(0.3, 1), 1.0), (3, 4, 2, 1)),
        blocks_per_group=blocks_per_group,
    )


def _generate_cell_grid(
    rng: np.random.Generator, cell: _Cell, carrier: CellularCarrier, subframes: list[int]
) -> Samples:
    amplitudes = np.stack([_generate_subframe_amplitudes(rng, cell, carrier, subframe) for subframe in subframes])
    grid = generate_qpsk(rng, *amplitudes.shape)
    grid *= amplitudes
    for slot_grid, subframe in zip(grid, subframes, strict=True):
        _add_sync_signals(rng, cell, slot_grid, subframe)
    return grid


def _generate_subframe_amplitudes(
    rng: np.random.Generator, cell: _Cell, carrier: CellularCarrier, subframe: int
) -> NDArray[np.float32]:
    """Return the amplitude of every resource element: shared, control and broadcast channels, and reference signals."""
    amplitudes = np.zeros((SYMBOLS_PER_SLOT, carrier.subcarrier_count), np.float32)
    shared_channel_amplitudes = _generate_shared_channel_amplitudes(
        rng, cell, carrier.block_count, has_system_information=subframe == 5
    )
    amplitudes[:] = np.repeat(shared_channel_amplitudes, SUBCARRIERS_PER_BLOCK)

    control_symbol_count = 1 + int(rng.binomial(2, cell.load)) + (carrier.block_count <= 10)
    # Control messages are interleaved over the whole carrier in groups of four elements.
    control_occupancy = rng.uniform(0.1, 0.4 + 0.6 * cell.load) if shared_channel_amplitudes.any() else 0.03
    is_used = rng.random((control_symbol_count, carrier.subcarrier_count // 4)) < control_occupancy
    amplitudes[:control_symbol_count] = np.repeat(is_used, 4, axis=1)

    center_subcarrier = carrier.subcarrier_count // 2
    if subframe == 0:
        amplitudes[7:11, center_subcarrier - 36 : center_subcarrier + 36] = cell.sync_gain
    for port_gain, positions in zip(cell.reference_gains, _REFERENCE_POSITIONS, strict=False):
        for symbol, offset in positions:
            amplitudes[symbol, (offset + cell.cell_id) % 6 :: 6] = port_gain
    amplitudes[cell.count_downlink_symbols(subframe) :] = 0
    return amplitudes


def _generate_shared_channel_amplitudes(
    rng: np.random.Generator, cell: _Cell, block_count: int, *, has_system_information: bool
) -> NDArray[np.float32]:
    """Return the amplitude of each resource block. Users differ in power and in beam gain toward the receiver."""
    amplitudes = np.zeros(block_count, np.float32)
    if cell.load == 1 or rng.random() < 0.5 * cell.load**0.7:
        amplitudes[:] = sample_gain(rng, -3, 0)
    for _ in range(rng.poisson(0.1 + 3 * cell.load**0.5) + has_system_information):
        amplitude = sample_gain(rng, -8, 2)
        allocated_blocks = min(
            block_count, round(sample_log_uniform(rng, 2, 4 + block_count * (0.12 + 0.8 * cell.load)))
        )
        if rng.random() < 0.25:
            is_granted = rng.random(block_count // cell.blocks_per_group + 1) < allocated_blocks / block_count
            amplitudes[np.repeat(is_granted, cell.blocks_per_group)[:block_count]] = amplitude
        else:
            first_block = sample_choice(
                rng, (0, block_count - allocated_blocks, int(rng.integers(block_count - allocated_blocks + 1)))
            )
            amplitudes[first_block : first_block + allocated_blocks] = amplitude
    return amplitudes


def _add_sync_signals(rng: np.random.Generator, cell: _Cell, slot_grid: Samples, subframe: int) -> None:
    center_subcarrier = slot_grid.shape[1] // 2
    primary_position, secondary_position = ((0, 6), (0, 5)) if cell.pattern == _LTE_FDD_PATTERN else ((1, 2), (0, 13))
    primary_sequence = np.delete(generate_zadoff_chu(_PRIMARY_SYNC_ROOTS[cell.cell_id % 3], 63), 31)
    secondary_sequence = np.sign(generate_qpsk(rng, 62).real)
    for (half_frame_subframe, symbol), sequence in (
        (primary_position, primary_sequence),
        (secondary_position, secondary_sequence),
    ):
        if subframe % 5 == half_frame_subframe:
            slot_grid[symbol, center_subcarrier - 36 : center_subcarrier + 36] = 0
            slot_grid[symbol, center_subcarrier - 31 : center_subcarrier + 31] = sequence * cell.sync_gain


def generate_lte_uplink(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return the uplink of one to three handsets on an FDD or TDD carrier."""
    channel_mhz, carrier = generate_lte_carrier(rng, duration_s)
    pattern = sample_choice(rng, _LTE_TDD_PATTERNS) if rng.random() < 0.25 else "U" * 10
    first_subframe = int(rng.integers(10))
    uplink_slots = [slot for slot in range(carrier.slot_count) if pattern[(first_subframe + slot) % 10] == "U"]
    grid = carrier.create_empty_grid()
    regions: list[Region] = []
    for handset_index in range(sample_choice(rng, (1, 2, 3), (3, 2, 1))):
        regions += _add_handset(rng, carrier, grid, uplink_slots, sample_gain(rng, -12, 0) if handset_index else 1.0)
    samples = carrier.modulate_grid(grid)
    if uplink_slots and rng.random() < 0.15:
        regions.append(_add_random_access(rng, carrier, samples, sample_choice(rng, uplink_slots)))
    max_width_hz = max((region.high_hz - region.low_hz for region in regions), default=0.0)
    return build_waveform(samples, carrier.sample_rate_hz, f"LTE uplink {channel_mhz} MHz", max_width_hz, regions)


def _add_handset(
    rng: np.random.Generator, carrier: CellularCarrier, grid: Samples, slots: list[int], amplitude: float
) -> list[Region]:
    regions = []

    def add_allocation(slot: int, symbol: int, first_block: int, values: Samples) -> None:
        symbol_count, subcarrier_count = values.shape
        first_subcarrier = first_block * SUBCARRIERS_PER_BLOCK
        first_symbol = slot * SYMBOLS_PER_SLOT + symbol
        grid[slot, symbol : symbol + symbol_count, first_subcarrier : first_subcarrier + subcarrier_count] = (
            amplitude * values
        )
        regions.append(
            carrier.compute_region(
                first_symbol, first_symbol + symbol_count, first_subcarrier, first_subcarrier + subcarrier_count
            )
        )

    activity_probability = rng.uniform(0.1, 1)
    sounding_period = sample_choice(rng, (2, 5, 10, 40))
    sounding_phase = rng.integers(sounding_period)
    control_block = int(rng.integers(1 + carrier.block_count // 25))
    first_block, block_count = _sample_grant(rng, carrier.block_count)
    for slot in slots:
        is_sounding = slot % sounding_period == sounding_phase
        if rng.random() < activity_probability:
            if rng.random() < 0.5:
                first_block, block_count = _sample_grant(rng, carrier.block_count)
            values = _generate_sc_fdma_subframe(rng, block_count)[: SYMBOLS_PER_SLOT - int(is_sounding)]
            if rng.random() < 0.1:  # hopping mirrors the second half of the subframe
                add_allocation(slot, 0, first_block, values[:7])
                add_allocation(slot, 7, carrier.block_count - first_block - block_count, values[7:])
            else:
                add_allocation(slot, 0, first_block, values)
        elif rng.random() < 0.5:
            edge_blocks = rng.permutation([control_block, carrier.block_count - 1 - control_block]).tolist()
            for symbol, edge_block in zip((0, 7), edge_blocks, strict=True):
                add_allocation(slot, symbol, edge_block, generate_qpsk(rng, 7, SUBCARRIERS_PER_BLOCK))
        if is_sounding:
            sounding_blocks = 4 * max(1, (carrier.block_count - 2) // 4 // sample_choice(rng, (1, 1, 2, 4)))
            comb = generate_qpsk(rng, 1, sounding_blocks * SUBCARRIERS_PER_BLOCK)
            comb[:, ::2] = 0
            add_allocation(
                slot, SYMBOLS_PER_SLOT - 1, int(rng.integers(carrier.block_count - sounding_blocks + 1)), comb
            )
    return regions


def _sample_grant(rng: np.random.Generator, carrier_blocks: int) -> tuple[int, int]:
    """Return the first resource block and the block count of a random uplink grant."""
    requested_blocks = min(sample_log_uniform(rng, 1, 2 * carrier_blocks), carrier_blocks * 0.96)
    block_count = max(
        allocated_blocks for allocated_blocks in _GRANT_BLOCK_COUNTS if allocated_blocks <= requested_blocks
    )
    return int(rng.integers(carrier_blocks - block_count + 1)), block_count


def _generate_sc_fdma_subframe(rng: np.random.Generator, block_count: int) -> Samples:
    """Return one SC-FDMA subframe: DFT-spread data and two reference symbols."""
    subcarrier_count = block_count * SUBCARRIERS_PER_BLOCK
    values: Samples = scipy.fft.fft(generate_qpsk(rng, SYMBOLS_PER_SLOT, subcarrier_count), norm="ortho")
    reference = generate_zadoff_chu(int(rng.integers(1, subcarrier_count - 1)), subcarrier_count - 1)
    values[_DEMODULATION_REFERENCE_SYMBOLS] = np.resize(reference, subcarrier_count)
    return values


def _add_random_access(rng: np.random.Generator, carrier: CellularCarrier, samples: Samples, slot: int) -> Region:
    """Add a format 0 preamble to `samples`: a cyclic prefix and 800 µs of Zadoff-Chu sequence, six blocks wide."""
    rate_hz = carrier.sample_rate_hz
    low_hz = int(rng.integers(carrier.block_count - 5)) * 180e3 - carrier.width_hz / 2
    spectrum = np.zeros(round(rate_hz / _PREAMBLE_SPACING_HZ), np.complex64)
    sequence = generate_zadoff_chu(int(rng.integers(1, _PREAMBLE_LENGTH)), _PREAMBLE_LENGTH)
    bins = round(low_hz / _PREAMBLE_SPACING_HZ) + 13 + np.arange(_PREAMBLE_LENGTH)
    spectrum[bins] = scipy.fft.fft(sequence, norm="ortho")
    body = scipy.fft.ifft(spectrum, norm="ortho")
    preamble = np.concatenate([body[-round(_PREAMBLE_PREFIX_S * rate_hz) :], body])
    start_sample = round((slot * carrier.slot_s - carrier.offset_s) * rate_hz)
    clipped_preamble = preamble[max(-start_sample, 0) : max(len(samples) - start_sample, 0)]
    samples[max(start_sample, 0) :][: len(clipped_preamble)] += clipped_preamble
    return Region(start_sample / rate_hz, (start_sample + len(preamble)) / rate_hz, low_hz, low_hz + 1.08e6)


def generate_nr_downlink(rng: np.random.Generator, duration_s: float) -> Waveform:
    """Return the downlink of one 5G NR cell, with a random load from idle to full."""
    channel_mhz, spacing_khz, block_count, fft_size, _ = sample_choice(
        rng, _NR_CHANNELS, [row[-1] for row in _NR_CHANNELS]
    )
    carrier = CellularCarrier(block_count, spacing_khz * 1e3, fft_size, duration_s, rng.uniform(0, 15e-3 / spacing_khz))
    pattern = sample_choice(rng, _NR_TDD_PATTERNS) if rng.random() < (0.9 if spacing_khz == 30 else 0.2) else "D"
    downlink_symbols = {"D": SYMBOLS_PER_SLOT, "S": sample_choice(rng, (6, 10)), "U": 0}
    load = sample_choice(rng, (0.0, sample_log_uniform(rng, 0.05, 0.4), rng.uniform(0.4, 1), 1.0), (2, 4, 3, 2))
    period_slots = round(_NR_SYNC_PERIOD_S / carrier.slot_s)
    # An idle cell has no other signal, so its observation window must contain the synchronization burst.
    first_slot = int(rng.integers(period_slots) if load else -rng.integers(carrier.slot_count))
    beam_gains = [
        sample_gain(rng, -15, 3) for _ in range(sample_choice(rng, (0, 1, 3, 7) if spacing_khz == 30 else (0, 1, 3)))
    ]
    beam_gains.insert(int(rng.integers(len(beam_gains) + 1)), sample_gain(rng, 0, 3))
    first_sync_subcarrier = SUBCARRIERS_PER_BLOCK * sample_choice(
        rng, (0, (block_count - 20) // 2, int(rng.integers(block_count - 19)))
    )
    control_symbol_count = int(rng.integers(1, 4))
    tracking_slot = int(rng.integers(period_slots))

    amplitudes = np.zeros((carrier.slot_count, SYMBOLS_PER_SLOT, carrier.subcarrier_count), np.float32)
    for index, slot_grid in enumerate(amplitudes):
        slot = (first_slot + index) % period_slots
        if rng.random() < load:
            _add_traffic(rng, slot_grid, control_symbol_count, load)
        if slot - tracking_slot in (0, 1):
            slot_grid[[4, 8], ::4] = 1.4  # tracking reference signals, in two consecutive slots
        for symbol, beam_gain in zip((2, 8), beam_gains[2 * slot : 2 * slot + 2], strict=False):
            _add_sync_block(
                slot_grid[symbol : symbol + 4, first_sync_subcarrier : first_sync_subcarrier + _NR_SYNC_SUBCARRIERS],
                beam_gain,
            )
        slot_grid[downlink_symbols[pattern[slot % len(pattern)]] :] = 0

    grid = generate_qpsk(rng, *amplitudes.shape)
    grid *= amplitudes
    regions = _find_active_regions(carrier, amplitudes)
    max_width_hz = max((region.high_hz - region.low_hz for region in regions), default=0.0)
    duplex = "FDD" if pattern == "D" else f"TDD {pattern}"
    detail = f"5G NR {channel_mhz} MHz {spacing_khz} kHz {duplex}, load {load:.0%}"
    return build_waveform(carrier.modulate_grid(grid), carrier.sample_rate_hz, detail, max_width_hz, regions)


def _add_traffic(rng: np.random.Generator, slot_grid: AmplitudeGrid, control_symbol_count: int, load: float) -> None:
    """Add grants in the control resource set to `slot_grid`, and the slots or mini-slots that they allocate."""
    block_count = slot_grid.shape[1] // SUBCARRIERS_PER_BLOCK
    is_used = rng.random(block_count // 6) < 0.15 + 0.6 * load
    slot_grid[:control_symbol_count, : len(is_used) * 6 * SUBCARRIERS_PER_BLOCK] = np.repeat(
        is_used, 6 * SUBCARRIERS_PER_BLOCK
    )
    for user_index in range(1 + rng.poisson(load)):
        is_full_bandwidth = user_index == 0 and rng.random() < load
        allocated_blocks = block_count if is_full_bandwidth else round(sample_log_uniform(rng, 3, block_count))
        first_subcarrier = (
            sample_choice(rng, (0, int(rng.integers(block_count - allocated_blocks + 1)))) * SUBCARRIERS_PER_BLOCK
        )
        first_symbol = control_symbol_count
        symbol_count = SYMBOLS_PER_SLOT - control_symbol_count
        if rng.random() < 0.15:
            symbol_count = sample_choice(rng, (2, 4, 7))
            first_symbol = int(rng.integers(control_symbol_count, SYMBOLS_PER_SLOT - symbol_count + 1))
        slot_grid[
            first_symbol : first_symbol + symbol_count,
            first_subcarrier : first_subcarrier + allocated_blocks * SUBCARRIERS_PER_BLOCK,
        ] = sample_gain(rng, -8, 3)


def _add_sync_block(sync_block: AmplitudeGrid, amplitude: float) -> None:
    """Fill `sync_block`: the primary sync signal, then three broadcast symbols with secondary sync in the second."""
    sync_block[:] = amplitude
    sync_block[0, :56] = 0
    sync_block[0, 183:] = 0
    sync_block[2, 48:56] = 0
    sync_block[2, 183:192] = 0


def _find_active_regions(carrier: CellularCarrier, amplitudes: AmplitudeGrid) -> list[Region]:
    """Return the bounding region of the active subcarriers of each run of active symbols."""
    active_mask = amplitudes.reshape(-1, carrier.subcarrier_count) > 0
    regions = []
    for first_symbol, end_symbol in find_runs(np.asarray(active_mask.any(axis=1))):
        active_subcarriers = np.flatnonzero(active_mask[first_symbol:end_symbol].any(axis=0))
        regions.append(
            carrier.compute_region(
                first_symbol, end_symbol, int(active_subcarriers[0]), int(active_subcarriers[-1]) + 1
            )
        )
    return regions
