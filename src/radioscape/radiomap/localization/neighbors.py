"""Weighted k-NN localization by the Sørensen distance of the powed representation (Torres-Sospedra et al., 2015)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from radioscape._core.arrays import Float32Array, Float64Array, IndexArray
from radioscape._core.jit import fast_log2, jit_vectorize
from radioscape.radiomap.localization.likelihood import PADDING_LOG_PRIOR, TILE_SIZE, split_into_blocks, sum_by_tile
from radioscape.radiomap.localization.votes import LOG_WEIGHT_CUTOFF, Votes, add_votes
from radioscape.radiomap.survey import RssiMatrix

INVERSE_TEMPERATURES = np.array([6, 10, 16, 28], np.float32)
"""For each variant, the exponent p in a fingerprint's weight, distance ** -p."""


def compute_powed_strength(rssi_dbm: Float32Array, noise_floor_dbm: float) -> Float32Array:
    """Return the powed representation of RSSI. It emphasizes strong readings, which vary faster with position."""
    strength: Float32Array = (np.maximum(rssi_dbm - np.float32(noise_floor_dbm), 0.5) / 50) ** 2
    return strength


@dataclass(frozen=True)
class FingerprintIndex:
    """An inverted index of fingerprints, with a block per transmitter and tile. A query reads only its transmitters."""

    candidates: Float64Array  # (tiles * TILE_SIZE, 4), see `add_votes`
    block_offsets: IndexArray  # (transmitters + 1,)
    block_tiles: IndexArray  # (blocks,)
    strength: NDArray[np.uint16]  # (blocks, TILE_SIZE), quantized because a query is memory-bound
    total_strength: Float32Array  # (tiles, TILE_SIZE), also in quantization steps
    quantization_step: np.float32

    @classmethod
    def from_blocks(
        cls, candidates: Float64Array, block_offsets: IndexArray, block_tiles: IndexArray, strength: Float32Array
    ) -> Self:
        """Build an index from blocks of `strength`, quantizing them to 16 bits."""
        step = strength.max(initial=1e-3) / np.float32(2**16 - 1)
        quantized = np.rint(strength / step)
        return cls(
            candidates,
            block_offsets,
            block_tiles,
            quantized.astype(np.uint16),
            sum_by_tile(quantized, block_tiles, len(candidates) // TILE_SIZE),
            step,
        )

    @classmethod
    def from_fingerprints(cls, candidates: Float64Array, strength: csr_array) -> Self:
        """Build an index from one row of `strength` per candidate. Nearby candidates share a tile."""
        order = KDTree(candidates[:, :2]).indices
        order = order[np.argsort(candidates[order, 2], kind="stable")]
        padded = candidates[np.pad(order, (0, -len(order) % TILE_SIZE), "edge")]
        padded[len(order) :, 3] = PADDING_LOG_PRIOR
        return cls.from_blocks(padded, *split_into_blocks(strength[order]))

    def accumulate_votes(
        self, rssi_matrix: RssiMatrix, strength: Float32Array, votes: Votes, inverse_temperatures: Float32Array
    ) -> None:
        """Add each scan's votes to `votes`. `strength` is the powed representation of `rssi_matrix.data`."""
        index_arrays = self.candidates, self.block_offsets, self.block_tiles, self.strength, self.total_strength
        _accumulate_votes(
            votes,
            rssi_matrix.indptr,
            rssi_matrix.indices,
            strength / self.quantization_step,
            *index_arrays,
            inverse_temperatures,
        )


@jit_vectorize
def _add_overlap(
    overlap: Float32Array,
    is_in_range: NDArray[np.bool_],
    reading_strength: np.float32,
    block_tiles: IndexArray,
    strength: NDArray[np.uint16],
) -> None:
    """Add min(reading, fingerprint) to each fingerprint's `overlap`. Consecutive tiles are processed in one loop."""
    flat_overlap = overlap.reshape(-1)
    flat_strength = strength.reshape(-1)
    run_start = 0
    for block in range(len(block_tiles)):
        is_in_range[block_tiles[block]] = True
        if block + 1 == len(block_tiles) or block_tiles[block + 1] != block_tiles[block] + 1:
            target_offset = np.uint64(block_tiles[run_start] * TILE_SIZE)
            source_offset = np.uint64(run_start * TILE_SIZE)
            for index in range(np.uint64((block + 1 - run_start) * TILE_SIZE)):
                flat_overlap[target_offset + index] += min(
                    reading_strength, np.float32(flat_strength[source_offset + index])
                )
            run_start = block + 1


@jit_vectorize
def _compute_distances(overlap: Float32Array, total_strength: Float32Array, scan_total: np.float32) -> np.float32:
    """Convert `overlap` to Sørensen distances in place, and return their minimum."""
    # Positive floats have the same order as their bit patterns, and an integer minimum vectorizes.
    min_bits = np.int32(2**31 - 1)
    for index in range(len(overlap)):
        distance = np.float32(1.01) - np.float32(2) * overlap[index] / (total_strength[index] + scan_total)
        overlap[index] = distance
        min_bits = min(min_bits, np.float32(distance).view(np.int32))
    return np.int32(min_bits).view(np.float32)


@jit_vectorize
def _accumulate_votes(
    votes: Votes,
    scan_offsets: IndexArray,
    transmitter: IndexArray,
    scan_strength: Float32Array,
    candidates: Float64Array,
    block_offsets: IndexArray,
    block_tiles: IndexArray,
    strength: NDArray[np.uint16],
    total_strength: Float32Array,
    inverse_temperatures: Float32Array,
) -> None:
    distance = np.zeros_like(total_strength)
    min_distance_by_tile = np.empty(len(total_strength), np.float32)
    score = np.empty(total_strength.size, np.float32)
    candidate_indices = np.empty(total_strength.size, np.uint32)
    for scan in range(len(votes)):
        scan_total = np.float32(1e-9)
        is_in_range = np.zeros(len(total_strength), np.bool_)
        for reading in range(scan_offsets[scan], scan_offsets[scan + 1]):
            reading_strength = scan_strength[reading]
            block_range = slice(block_offsets[transmitter[reading]], block_offsets[transmitter[reading] + 1])
            scan_total += reading_strength
            _add_overlap(distance, is_in_range, reading_strength, block_tiles[block_range], strength[block_range])
        min_distance = np.float32(1.01)
        count = 0
        for tile in range(len(total_strength)):
            min_distance_by_tile[tile] = (
                _compute_distances(distance[tile], total_strength[tile], scan_total) if is_in_range[tile] else np.inf
            )
            min_distance = min(min_distance, min_distance_by_tile[tile])
        max_distance = np.float32(
            min(
                min_distance * np.exp(LOG_WEIGHT_CUTOFF / inverse_temperatures.min()),
                min_distance + (1.01 - min_distance) / 2,
            )
        )
        for tile in range(len(total_strength)):
            if min_distance_by_tile[tile] <= max_distance:
                for index in range(TILE_SIZE):
                    score[count] = distance[tile, index]
                    candidate_indices[count] = tile * TILE_SIZE + index
                    count += distance[tile, index] <= max_distance
            for index in range(TILE_SIZE if is_in_range[tile] else 0):
                distance[tile, index] = 0
        for index in range(count):
            score[index] = np.float32(0.693) * (fast_log2(min_distance) - fast_log2(score[index]))
        add_votes(votes[scan], score[:count], candidate_indices[:count], candidates, inverse_temperatures)
