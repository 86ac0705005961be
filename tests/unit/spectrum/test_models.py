from dataclasses import replace

import numpy as np
import onnx
import pytest

from radioscape.errors import InputError
from radioscape.spectrum import models as inference
from radioscape.spectrum.classifier import classify
from radioscape.spectrum.models import (
    BUNDLED_MODEL_PATH,
    METADATA_KEY,
    choose_models,
    delete_model,
    install_model,
    load_available_models,
    load_bundled_model,
    load_model,
    parse_model,
)
from radioscape.spectrum.recording import from_samples
from radioscape.spectrum.simulator.band import Band, simulate
from tools.testing.networks import build_memory_intensive_model, build_nonterminating_model, build_tiny_model


def build_model_bytes(text):
    graph = onnx.load_from_string(load_bundled_model().content)
    onnx.helper.set_model_props(graph, {METADATA_KEY: text})
    return graph.SerializeToString()


def build_model_variant(**changes):
    return parse_model(build_model_bytes(replace(load_bundled_model().card, **changes).to_json()))


def test_bundled_model_is_small_and_trained_only_on_simulation():
    assert BUNDLED_MODEL_PATH.stat().st_size < 5e6
    assert "and 0 recordings" in load_bundled_model().card.trained_on


def test_choose_models_selects_by_band_and_classes():
    bands_hz = dict.fromkeys(("lora", "sigfox", "zwave"), ((863e6, 870e6),))
    sub_ghz = build_model_variant(name="low", classes=(*bands_hz, "other"), bands_hz=bands_hz)
    ism = load_bundled_model()
    drone = build_model_variant(
        name="drone", classes=("a", "b", "drone", "other"), bands_hz={"a": ((1, 2),), "b": ((1, 2),)}
    )

    def get_selected_classes(models, band_hz, classes=None):
        return {model.card.name: names for model, names in choose_models(models, band_hz, classes)}

    assert get_selected_classes([sub_ghz, ism], (860e6, 880e6)) == {"low": sub_ghz.card.classes}
    assert (
        get_selected_classes([sub_ghz, ism], (2430e6, 2450e6))
        == get_selected_classes([sub_ghz, ism], None)
        == {"ism": ism.card.classes}
    )
    assert get_selected_classes([sub_ghz, ism], None, ["lora"]) == {"low": ("lora",)}
    assert (
        get_selected_classes([sub_ghz, ism], (2430e6, 2450e6), ["lora"])
        == get_selected_classes([sub_ghz, ism], (90e6, 110e6))
        == {}
    )
    assert get_selected_classes([drone, ism], (2430e6, 2450e6)) == {"ism": ism.card.classes, "drone": ("drone",)}


def test_model_can_be_installed_listed_and_deleted():
    install_model(build_model_variant(name="mine"))
    assert [model.card.name for model in load_available_models()] == ["mine", "ism"]
    assert load_model("mine").card.name == "mine"
    with pytest.raises(InputError, match="--replace"):
        install_model(build_model_variant(name="mine"))
    delete_model("mine")
    with pytest.raises(InputError, match="no such model"):
        load_model("mine")


def test_newer_format_is_rejected_with_file_name():
    with pytest.raises(InputError, match=r"future\.onnx: model format 2 needs a newer"):
        parse_model(build_model_bytes('{"format": 2}'), "future.onnx")


@pytest.mark.parametrize("length", [0, 100, 100_000])
def test_truncated_file_is_rejected(length):
    with pytest.raises(InputError, match="not a Radioscape model"):
        parse_model(load_bundled_model().content[:length])


@pytest.mark.parametrize(
    "changes",
    [{"classes": ("one",)}, {"classes": ("a",) * 4}, {"transform": "wigner"}, {"name": "../escape"}, {"name": 7}],
)
def test_invalid_model_card_is_rejected(changes):
    with pytest.raises(InputError):
        build_model_variant(**changes)


def test_model_with_external_data_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        onnx.load_from_string(load_bundled_model().content), "a.onnx", save_as_external_data=True, location="weights"
    )
    with pytest.raises(InputError, match="not a Radioscape model"):
        load_model("a.onnx")


def test_model_exceeding_memory_or_time_limit_is_rejected(monkeypatch):
    assert parse_model(build_memory_intensive_model(2**20)).card.name == "tiny"
    with pytest.raises(InputError, match="at most 1024 MB"):
        parse_model(build_memory_intensive_model(2**31))
    monkeypatch.setattr(inference, "MAX_TRIAL_S", 0.1)
    with pytest.raises(InputError, match=r"at most 0\.1 s"):
        parse_model(build_nonterminating_model())


def test_model_with_undersized_output_is_rejected():
    crop = onnx.helper.make_node("Slice", ["features", "starts", "ends"], ["planes"])
    model = parse_model(build_tiny_model(crop, starts=[0, 0, 0, 0], ends=[1, 4, 64, 32]))
    with pytest.raises(InputError, match=r"returned logits of shape .* expected at least"):
        classify(from_samples(np.ones(100_000, np.complex64), 50e6), [model])


def test_models_with_different_transforms_classify_one_recording():
    names = ("a", "b", "renamed", "other")
    cwt_model = build_model_variant(name="second", classes=names, bands_hz={}, transform="cwt")
    ((samples, _),) = simulate(Band(seed=1))
    result = classify(from_samples(samples, 50e6), [cwt_model, load_bundled_model()], classes=["wifi", "renamed"])
    assert (set(result.labels), set(result.models)) == ({"wifi", "renamed"}, {"second", "ism"})
