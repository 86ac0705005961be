"""Run the studies of docs/evaluation/radio-maps.md: python -m tools.studies.radiomap DIRECTORY [SITE...].

DIRECTORY has a subdirectory per site, with full.csv.gz, sparse.csv.gz (a subset of its positions), test.csv.gz and,
if the transmitter positions are known, radios.csv. Each result is a ratio of errors.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from radioscape.radiomap.building import build_map
from radioscape.radiomap.emitters import find_emitters
from radioscape.radiomap.field import fit_field
from radioscape.radiomap.localization.ensemble import Ensemble, estimate_noise_floor_dbm
from radioscape.radiomap.localization.likelihood import CellPredictions
from radioscape.radiomap.localization.smoothing import smooth_fixes
from radioscape.radiomap.maps import RadioMap
from radioscape.radiomap.reading import read_points, read_scans, read_survey
from radioscape.radiomap.suggestions import suggest_positions
from radioscape.radiomap.survey import Points, Scans, Survey
from tools.studies.table import print_study

RANDOM_DRAW_COUNT = 5


def compute_mean_error_m(estimates: Points, truth: Points) -> float:
    return float(np.nanmean(np.hypot(*(estimates.xy_m - truth.xy_m).T)))


def evaluate_emitters(radio_map: RadioMap, radios_path: Path) -> float:
    """Return the median emitter error, relative to choosing the survey position with the highest mean RSSI."""
    truth_m = (
        pd.read_csv(radios_path, index_col="transmitter").reindex(radio_map.transmitters)[["x_m", "y_m"]].to_numpy()
    )
    points, position_indices = radio_map.survey.points.find_unique()
    strongest_indices = (
        pd.DataFrame(radio_map.survey.scans.to_dense()).groupby(position_indices).mean().fillna(-999).idxmax()
    )
    error_m, baseline_error_m = (
        np.hypot(*(xy_m - truth_m).T) for xy_m in (find_emitters(radio_map).points.xy_m, points.xy_m[strongest_indices])
    )
    return float(np.nanmedian(error_m) / np.median(baseline_error_m[np.isfinite(error_m)]))


def evaluate_robustness(radio_map: RadioMap, scans: Scans, truth: Points, rng: np.random.Generator) -> dict[str, float]:
    """Return the mean error on perturbed scans, and after smoothing, relative to that on the original scans."""
    rssi_dbm = scans.to_dense()
    fixes = radio_map.locate(scans)
    is_removed = rng.permutation(rssi_dbm.shape[1]) < round(rssi_dbm.shape[1] / 5)
    perturbed_rssi_dbm = {
        "+8 dB": rssi_dbm + 8,
        "-8 dB": rssi_dbm - 8,
        "20% removed": np.where(is_removed, np.nan, rssi_dbm),
    }
    fixes_by_case = {
        name: radio_map.locate(Scans.from_dense(scans.transmitters, case_rssi_dbm))
        for name, case_rssi_dbm in perturbed_rssi_dbm.items()
    }
    fixes_by_case["smoothed"] = smooth_fixes(fixes)
    return {
        name: compute_mean_error_m(case_fixes.points, truth) / compute_mean_error_m(fixes.points, truth)
        for name, case_fixes in fixes_by_case.items()
    }


def evaluate_suggestions(
    sparse_map: RadioMap, full_survey: Survey, scans: Scans, truth: Points, rng: np.random.Generator
) -> dict[str, float]:
    """Return the errors after extending the sparse survey by 50% at suggested positions, relative to random ones.

    Each suggestion is snapped to the nearest unused position of `full_survey`.
    """
    points, position_indices = full_survey.points.find_unique()
    is_surveyed = sparse_map.survey.points.find_nearest(points, 1)[0][:, 0] == 0
    unused_indices = np.flatnonzero(~is_surveyed)
    added_count = is_surveyed.sum() // 2
    test_points, test_indices = truth.find_unique()

    def select_suggested_indices(candidates: Points | None) -> list[int]:
        selected_indices: list[int] = []
        for neighbors in points[unused_indices].find_nearest(
            suggest_positions(sparse_map, added_count, candidates), min(20, len(unused_indices))
        )[1]:
            selected_indices += [
                index
                for index in unused_indices[neighbors[neighbors < len(unused_indices)]]
                if index not in selected_indices
            ][:1]
        return selected_indices

    def compute_errors(added_indices: list[int]) -> tuple[float, float]:
        survey = full_survey[is_surveyed[position_indices] | np.isin(position_indices, added_indices)]
        field = fit_field(survey)
        expected = CellPredictions.from_field(field, sparse_map.accuracy.median_m, estimate_noise_floor_dbm(survey))
        extended_map = replace(
            sparse_map, survey=survey, locator=Ensemble(survey, expected, sparse_map.locator.weights)
        )
        residuals_db = field.predict(test_points).rssi_dbm[test_indices] - scans.to_dense()
        return compute_mean_error_m(extended_map.locate(scans).points, truth), float(
            np.sqrt(np.nanmean(residuals_db**2))
        )

    random_errors = np.mean(
        [compute_errors(list(rng.choice(unused_indices, added_count, False))) for _ in range(RANDOM_DRAW_COUNT)], 0
    )
    (fix_ratio, rssi_ratio), (unconstrained_ratio, _) = (
        compute_errors(select_suggested_indices(candidates)) / random_errors for candidates in (points, None)
    )
    return {"suggested: fixes": fix_ratio, "levels": rssi_ratio, "fixes, no --among": unconstrained_ratio}


def evaluate_site(directory: Path) -> dict[str, float]:
    full_map, sparse_map = (
        build_map(read_survey(directory / f"{survey_name}.csv.gz")) for survey_name in ("full", "sparse")
    )
    scans = read_scans(directory / "test.csv.gz")
    truth = read_points(directory / "test.csv.gz", full_map.survey)
    rng = np.random.default_rng(0)
    row = evaluate_robustness(full_map, scans, truth, rng) | evaluate_suggestions(
        sparse_map, full_map.survey, scans, truth, rng
    )
    if (radios_path := directory / "radios.csv").exists():
        row |= {
            "emitters, full": evaluate_emitters(full_map, radios_path),
            "emitters, sparse": evaluate_emitters(sparse_map, radios_path),
        }
    return row


if __name__ == "__main__":
    print_study(evaluate_site, __doc__, "full.csv.gz")
