"""Run the studies of docs/evaluation/tracking.md: python -m tools.studies.tracking DIRECTORY [CASE...].

DIRECTORY has a subdirectory per case, with nodes.csv, empty.csv.gz, test.csv.gz, test_positions.csv and optionally
walk.csv.gz and walk_positions.csv. Each result is a mean error in metres.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pywt
from numpy.lib.stride_tricks import sliding_window_view

from radioscape.tracking.calibration import calibrate
from radioscape.tracking.evaluation import evaluate_tracks
from radioscape.tracking.links import Frames
from radioscape.tracking.reading import read_links, read_nodes, read_positions
from tools.studies.table import print_study

_WINDOW_FRAMES = 16


def denoise_frames(frames: Frames, wavelet: str, noise_db: np.ndarray) -> Frames:
    """Denoise causally: each output is the last sample of a sliding window with soft-thresholded wavelet details."""
    filled_dbm = pd.DataFrame(frames.rssi_dbm).ffill().bfill().fillna(0).to_numpy()
    windows = sliding_window_view(np.pad(filled_dbm, ((_WINDOW_FRAMES - 1, 0), (0, 0)), "edge"), _WINDOW_FRAMES, 0)
    approximation, *details = pywt.wavedec(windows, wavelet, level=2)
    threshold_db = (noise_db[:, None] + 0.01) * np.sqrt(2 * np.log(_WINDOW_FRAMES))
    thresholded_details = [np.sign(detail) * np.maximum(np.abs(detail) - threshold_db, 0) for detail in details]
    denoised_dbm = pywt.waverec([approximation, *thresholded_details], wavelet)[..., -1]
    return replace(frames, rssi_dbm=np.where(np.isnan(frames.rssi_dbm), np.nan, denoised_dbm).astype(np.float32))


def evaluate_case(directory: Path) -> dict[str, float]:
    nodes = read_nodes(directory / "nodes.csv")
    rng = np.random.default_rng(0)
    empty_frames, test_frames = (read_links(directory / f"{name}.csv.gz", nodes) for name in ("empty", "test"))
    walk_path = directory / "walk.csv.gz"
    walk_frames = read_links(walk_path, nodes) if walk_path.exists() else None
    walk_positions = walk_frames and read_positions(directory / "walk_positions.csv")
    truth = read_positions(directory / "test_positions.csv")
    tracker = calibrate(nodes, empty_frames, walk_frames, walk_positions)

    def compute_error_m(frames: Frames, tracker=tracker) -> float:
        return evaluate_tracks(tracker.run(frames), truth, nodes, test_frames.time_s).mean_m

    def compute_perturbed_error_m(offset_db: np.ndarray) -> float:
        return compute_error_m(replace(test_frames, rssi_dbm=(test_frames.rssi_dbm + offset_db).astype(np.float32)))

    dead_node_offsets_db = (
        np.where([name in link[:2] for link in test_frames.links], np.nan, 0) for name in nodes.names[:10]
    )
    row = {
        "expected": tracker.report.expected_error_m,
        "clean": compute_error_m(test_frames),
        "offsets": compute_perturbed_error_m(rng.normal(0, 4, len(test_frames.links))),
        "loss": compute_perturbed_error_m(np.where(rng.random(test_frames.rssi_dbm.shape) < 0.3, np.nan, 0)),
        "worst dead node": max(map(compute_perturbed_error_m, dead_node_offsets_db)),
    }
    noise_db = np.nan_to_num(pd.DataFrame(empty_frames.rssi_dbm).std().to_numpy())
    for wavelet in ("haar", "db2"):
        denoised_tracker = calibrate(
            nodes, empty_frames, walk_frames and denoise_frames(walk_frames, wavelet, noise_db), walk_positions
        )
        row[wavelet] = compute_error_m(denoise_frames(test_frames, wavelet, noise_db), denoised_tracker)
    return row


if __name__ == "__main__":
    print_study(evaluate_case, __doc__, "nodes.csv")
