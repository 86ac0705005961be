"""A Sphinx directive, `protobuf-reference`, that documents the services and types in protos/ from their comments."""

import tempfile
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from docutils import nodes
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    ServiceDescriptorProto,
)
from grpc_tools import protoc
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

PROTO_DIRECTORY = Path(__file__).parents[1] / "protos"
PACKAGE_PREFIX = ".radioscape.v1."

# Leading comments by source path: alternating field numbers and indices, as in SourceCodeInfo.Location.
Comments = dict[tuple[int, ...], str]


def compile_descriptors(proto_paths: list[Path]) -> FileDescriptorSet:
    """Return the descriptors of `proto_paths`, including their comments."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory) / "descriptors.binpb"
        arguments = [f"-I{PROTO_DIRECTORY}", f"-I{files('grpc_tools') / '_proto'}", "--include_source_info"]
        if status := protoc.main(["protoc", *arguments, f"-o{output_path}", *map(str, proto_paths)]):
            raise RuntimeError(f"protoc exited with status {status}")
        return FileDescriptorSet.FromString(output_path.read_bytes())


def format_type_name(type_name: str) -> str:
    """Return a Markdown link for a type of this package, or the qualified name of an external type."""
    if not type_name.startswith(PACKAGE_PREFIX):
        return f"`{type_name.lstrip('.')}`"
    name = type_name.removeprefix(PACKAGE_PREFIX)
    return f"[`{name}`](#proto-{name.lower()})"


def format_field_type(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    """Return the type and label of `field` in Markdown."""
    for nested_message in message.nested_type:
        if nested_message.options.map_entry and field.type_name.endswith(f".{nested_message.name}"):
            key_type, value_type = (
                format_field_type(entry_field, nested_message) for entry_field in nested_message.field
            )
            return f"map from {key_type} to {value_type}"
    scalar_name = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    type_name = format_type_name(field.type_name) if field.type_name else f"`{scalar_name}`"
    if field.label == field.LABEL_REPEATED:
        return f"repeated {type_name}"
    if field.proto3_optional:
        return f"optional {type_name}"
    if field.HasField("oneof_index"):
        return f"{type_name}, in oneof `{message.oneof_decl[field.oneof_index].name}`"
    return type_name


def format_section(name: str, comment: str, header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    """Return a link target, a heading, `comment`, and a table if there are any `rows`."""
    table_rows = [header, ("---",) * len(header), *rows] if rows else []
    table = "\n".join(f"| {' | '.join(row)} |" for row in table_rows)
    return f"(proto-{name.lower()})=\n### {name}\n\n{comment}\n\n{table}\n"


def format_service(service: ServiceDescriptorProto, path: tuple[int, ...], comments: Comments) -> str:
    """Return the section that lists the methods of `service`."""
    rows = [
        (
            f"`{method.name}`",
            ("stream " if method.client_streaming else "") + format_type_name(method.input_type),
            ("stream " if method.server_streaming else "") + format_type_name(method.output_type),
            comments.get((*path, service.METHOD_FIELD_NUMBER, index), ""),
        )
        for index, method in enumerate(service.method)
    ]
    return format_section(service.name, comments.get(path, ""), ("Method", "Request", "Response", "Description"), rows)


def format_message(message: DescriptorProto, name: str, path: tuple[int, ...], comments: Comments) -> Iterator[str]:
    """Yield the section that lists the fields of `message`, then those of its nested messages."""
    rows = [
        (
            f"`{field.name}`",
            format_field_type(field, message),
            comments.get((*path, message.FIELD_FIELD_NUMBER, index), ""),
        )
        for index, field in enumerate(message.field)
    ]
    yield format_section(name, comments.get(path, ""), ("Field", "Type", "Description"), rows)
    for index, nested_message in enumerate(message.nested_type):
        if not nested_message.options.map_entry:
            nested_path = (*path, message.NESTED_TYPE_FIELD_NUMBER, index)
            yield from format_message(nested_message, f"{name}.{nested_message.name}", nested_path, comments)


def format_enum(enum: EnumDescriptorProto, path: tuple[int, ...], comments: Comments) -> str:
    """Return the section that lists the values of `enum`."""
    rows = [
        (f"`{value.name}`", str(value.number), comments.get((*path, enum.VALUE_FIELD_NUMBER, index), ""))
        for index, value in enumerate(enum.value)
    ]
    return format_section(enum.name, comments.get(path, ""), ("Value", "Number", "Description"), rows)


def format_file(file: FileDescriptorProto) -> Iterator[str]:
    """Yield the Markdown sections for the top-level definitions of `file`."""
    comments = {
        tuple(location.path): " ".join(location.leading_comments.split()).replace("|", r"\|").replace("<", "&lt;")
        for location in file.source_code_info.location
    }
    yield f"## {Path(file.name).name}\n"
    for index, service in enumerate(file.service):
        yield format_service(service, (file.SERVICE_FIELD_NUMBER, index), comments)
    for index, message in enumerate(file.message_type):
        yield from format_message(message, message.name, (file.MESSAGE_TYPE_FIELD_NUMBER, index), comments)
    for index, enum in enumerate(file.enum_type):
        yield format_enum(enum, (file.ENUM_TYPE_FIELD_NUMBER, index), comments)


class ProtobufReference(SphinxDirective):
    """Insert the reference for all proto files into a Markdown page."""

    def run(self) -> list[nodes.Node]:
        proto_paths = sorted(PROTO_DIRECTORY.rglob("*.proto"))
        for path in proto_paths:
            self.env.note_dependency(path)
        sections = (section for file in compile_descriptors(proto_paths).file for section in format_file(file))
        return self.parse_text_to_nodes("\n".join(sections), allow_section_headings=True)


def setup(app: Sphinx) -> dict[str, bool]:
    """Register the directive."""
    app.add_directive("protobuf-reference", ProtobufReference)
    return {"parallel_read_safe": True}
