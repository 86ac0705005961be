"""Compute the GAN table of docs/evaluation/radio-maps.md: python -m tools.studies.gan DIRECTORY [SITE...].

DIRECTORY has a subdirectory per site, which contains test.csv.gz and one or more surveys named NAME.csv.gz.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

from radioscape._core.arrays import Float32Array
from radioscape.radiomap.reading import read_survey
from radioscape.radiomap.reference.methods import TRAINING_SET_BUILDERS, fit_perceptron
from radioscape.radiomap.reference.perceptron import FeatureScaler
from radioscape.radiomap.reference.smooth_map import SlotPredictions, SmoothMap
from radioscape.radiomap.survey import Scans, Survey


def build_gaussian_training_sets(survey: Survey, scaler: FeatureScaler, rng: np.random.Generator) -> list[Survey]:
    """Ablate `gan`: use the same map and points, with Gaussian noise of equal variance and independent dropouts."""
    smooth_map = SmoothMap.from_survey(survey, rng)

    def sample_residuals(expected: SlotPredictions) -> Float32Array:
        is_detected = rng.random(expected.probability.shape) < expected.probability
        return np.where(is_detected, rng.normal(0, smooth_map.noise_db, is_detected.shape), np.nan).astype(np.float32)

    return [survey, smooth_map.generate_survey(sample_residuals)]


METHODS = {**TRAINING_SET_BUILDERS, "no adversary": build_gaussian_training_sets}


def evaluate_method(path: Path, method: str, seed: int = 0) -> dict[str, object]:
    """Train `method` on the survey at `path`, and evaluate it on test.csv.gz in the same directory."""
    survey = read_survey(path)
    test_survey = read_survey(path.with_name("test.csv.gz"))
    start_cpu_s = time.process_time()
    perceptron = fit_perceptron(METHODS[method], survey, np.random.default_rng(seed))
    cpu_s = time.process_time() - start_cpu_s
    rssi_dbm = pd.DataFrame(test_survey.scans.to_dense(), columns=test_survey.scans.transmitters)
    rssi_dbm = rssi_dbm.reindex(columns=survey.scans.transmitters)
    estimates = perceptron.locate(Scans.from_dense(survey.scans.transmitters, rssi_dbm.to_numpy()).rssi_matrix)
    return {
        "case": f"{path.parent.name}, {path.name.removesuffix('.csv.gz')} ({len(survey.points.find_unique()[0])})",
        "method": method,
        "error_m": np.linalg.norm(estimates.xy_m - test_survey.points.xy_m, axis=1).mean(),
        "cpu_s": cpu_s,
    }


def format_table(results: pd.DataFrame) -> str:
    error_m, cpu_s = (results.pivot_table(name, "case", "method", sort=False) for name in ("error_m", "cpu_s"))
    ratio = np.exp(np.log(error_m.div(error_m["raw-mlp"], axis=0)).mean())
    is_gan = error_m.columns == "gan"
    rows = [
        ["Site, survey (positions)", *error_m.columns],
        ["---", *["---:"] * len(error_m.columns)],
        *([str(case), *errors.map("{:.2f}".format)] for case, errors in error_m.iterrows()),
        ["**Over raw-mlp, geometric mean**", *ratio.map("**{:.2f}**".format)],
        ["Cases in which gan is better", *error_m.gt(error_m["gan"], axis=0).sum().astype(str).mask(is_gan, "")],
        ["CPU seconds per fit, median", *cpu_s.median().map("{:.1f}".format)],
        ["CPU seconds per fit, maximum", *cpu_s.max().map("{:.1f}".format)],
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sites", nargs="*", help="default: all")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    paths = [path for site in options.sites or ["*"] for path in sorted(options.directory.glob(f"{site}/*.csv.gz"))]
    paths = [path for path in paths if path.name != "test.csv.gz"]
    if not paths:
        parser.error(f"{options.directory} contains no SITE/NAME.csv.gz")
    print(
        format_table(
            pd.DataFrame([evaluate_method(path, method, options.seed) for path in paths for method in METHODS])
        )
    )
