"""Imports, commands, output fields, protos, settings, metrics and Helm values of a released version still exist."""

import importlib
import inspect
import json
import pkgutil
import re
import urllib.request
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

import radioscape.v1
from radioscape.spectrum.recording import open_recording
from radioscape_services.runtime.settings import Settings

CHART_DIRECTORY = Path(__file__).parents[2] / "charts" / "radioscape"
SETUP_COMMANDS = [
    "simulate band --duration 10ms --seed 1",
    "track simulate room --duration 20 --nodes 6 --channels 1",
    "track calibrate --nodes room/nodes.csv --empty room/empty.csv --output room.tracker",
    "schedule simulate fleet.toml sightings.csv --duration 2h",
]


@pytest.fixture(scope="module")
def interface(fixture_directory):
    return json.loads((fixture_directory / "interface.json").read_text())


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if isinstance(value, dict):
        return {
            path for key, item in value.items() for path in {prefix + key} | list_key_paths(item, f"{prefix}{key}.")
        }
    return set()


def list_output_fields(output):
    """Return the header of CSV output, or the sorted key paths of JSON lines."""
    if output.startswith(("{", "[")):
        return sorted(list_key_paths([json.loads(line) for line in output.splitlines()]))
    return output.splitlines()[0].split(",")


def list_attributes(cls):
    """Include instance attributes, which exist only once `__init__` has run."""
    try:
        source = inspect.getsource(cls)
    except (OSError, TypeError):
        source = ""
    return {*dir(cls), *getattr(cls, "__dataclass_fields__", ()), *re.findall(r"\bself\.(\w+)", source)}


def list_proto_elements():
    elements = set()
    for module in pkgutil.iter_modules(radioscape.v1.__path__):
        if not module.name.endswith("_pb2"):
            continue
        serialized = importlib.import_module(f"radioscape.v1.{module.name}").DESCRIPTOR.serialized_pb
        file = FileDescriptorProto.FromString(serialized)
        for message in file.message_type:
            for field in message.field:
                field_type = field.type_name.rpartition(".")[2] or field.type
                elements.add(f"{module.name}:{message.name}.{field.name}={field.number}:{field_type}:{field.label}")
        for enum in file.enum_type:
            elements |= {f"{module.name}:{enum.name}.{value.name}={value.number}" for value in enum.value}
        for service in file.service:
            for method in service.method:
                streaming = f"{method.client_streaming:d}{method.server_streaming:d}"
                elements.add(f"{module.name}:{service.name}/{method.name}:{streaming}")
    return elements


def list_helm_values(schema, root=None, prefix=""):
    root = root or schema
    if "$ref" in schema:
        section, name = schema["$ref"].split("/")[1:]
        return list_helm_values(root[section][name], root, prefix)
    paths = {path for part in schema.get("allOf", ()) for path in list_helm_values(part, root, prefix)}
    for name, child in schema.get("properties", {}).items():
        paths |= {prefix + name} | list_helm_values(child, root, f"{prefix}{name}.")
    return paths


def list_metrics(metrics_url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics_url) as response:
        return set(re.findall(r"^# TYPE (radioscape\w+)(?<!_created) ", response.read().decode(), re.MULTILINE))


@pytest.fixture(scope="module")
def released_objects(local_platform, run_command, tmp_path_factory):
    """Roots of documented objects that have no documented import path."""
    directory = tmp_path_factory.mktemp("objects")
    run_command(*SETUP_COMMANDS[0].split(), cwd=directory)
    return {"client": local_platform.client, "recording": open_recording(directory / "band.sigmf-meta")}


def resolve_name(name, roots):
    """Resolve `module:attribute.path`, or `root.attribute.path` for one of `roots`."""
    if ":" in name:
        return pkgutil.resolve_name(name)
    root_name, *attributes = name.split(".")
    value = roots[root_name]
    for attribute in attributes:
        value = getattr(value, attribute)
    return value


def test_released_callables_keep_their_parameters(interface, released_objects):
    for name, signature in interface["callables"].items():
        parameters = inspect.signature(resolve_name(name, released_objects)).parameters
        positional = [key for key, value in parameters.items() if value.kind is value.POSITIONAL_OR_KEYWORD]
        assert len(positional) >= len(signature["positional"]), name
        for released_name, current_name in zip(signature["positional"], positional, strict=False):
            assert released_name in (None, current_name), name  # None: the manual does not name that parameter
        assert set(signature["keywords"]) <= set(parameters), name


def test_released_classes_keep_their_attributes(interface):
    for name, attributes in interface["classes"].items():
        assert set(attributes) <= list_attributes(pkgutil.resolve_name(name)), name


def test_released_commands_keep_their_options(interface, run_command):
    for command, options in interface["commands"].items():
        help_text = run_command(*command.split(), "--help")
        assert set(options) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", help_text)), command


def test_released_commands_keep_their_output_fields(
    interface, run_command, local_platform, fixture_directory, tmp_path
):
    (tmp_path / "points.csv").write_text("x_m,y_m\n3,4\n")
    for command in SETUP_COMMANDS:
        run_command(*command.split(), cwd=tmp_path)
    for command, released_fields in interface["outputs"].items():
        arguments = [word.format(stored=fixture_directory, server=local_platform.address) for word in command.split()]
        output = run_command(*arguments, cwd=tmp_path)
        if "--json" in command:
            assert set(released_fields) <= set(list_output_fields(output)), command
        else:
            assert list_output_fields(output)[: len(released_fields)] == released_fields, command


def test_released_protos_keep_their_names_numbers_and_types(interface):
    assert set(interface["protos"]) <= list_proto_elements()


def test_released_settings_exist(interface):
    assert set(interface["settings"]) <= set(Settings.model_fields)


def test_released_metrics_exist(interface, local_platform):
    assert set(interface["metrics"]) <= list_metrics(local_platform.metrics_url)


def test_released_helm_values_exist(interface):
    schema = json.loads((CHART_DIRECTORY / "values.schema.json").read_text())
    assert set(interface["helm_values"]) <= list_helm_values(schema)
