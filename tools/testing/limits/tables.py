"""Limits of the table reader, which all domains share."""

import gzip
import io
import zipfile
from itertools import permutations

import openpyxl

from radioscape.tables.header import MAX_COLUMNS, MAX_TITLE_ROWS
from radioscape.tables.reader import MAX_CELLS, MAX_ROWS
from radioscape.tables.source import MAX_BYTES, MAX_LINE_BYTES, MAX_SHEET_CELLS, MAX_SHEET_MEMORY_BYTES
from radioscape.tracking.links import MAX_LINKS
from radioscape.tracking.reading.positions import MAX_WAYPOINT_PEOPLE
from tools.testing.limits.registry import MIB, command_case, open_zip, write_file

PACKET_HEADER = "time_s,sender,receiver,rssi_dbm,channel"


def prepare_survey(directory, content, size_bytes=None):
    return ["map", "build", write_file(directory / "survey", content, size_bytes), "--output", directory / "map"]


def prepare_links(directory, lines, node_count=3):
    rows = "".join(f"{node},{node},{node % 2}\n" for node in range(1, node_count + 1))
    nodes_path = write_file(directory / "nodes.csv", "node,x_m,y_m\n" + rows)
    links_path = write_file(directory / "links.csv", "\n".join(lines))
    return ["track", "calibrate", "--nodes", nodes_path, "--empty", links_path, "--output", directory / "tracker"]


def build_gzip_table(block, block_count):
    """Return concatenated gzip members, which decompress as one file."""
    return gzip.compress(b"x,y,a\n") + gzip.compress(block) * block_count


def build_workbook(rows, shared_string=b""):
    """Return an .xlsx file whose sheet does not declare its dimensions."""
    workbook = openpyxl.Workbook()
    template = io.BytesIO()
    output = io.BytesIO()
    workbook.active["A1"] = "x"
    workbook.save(template)
    replacements = {
        "xl/worksheets/sheet1.xml": [b"<worksheet><sheetData>", *rows, b"</sheetData></worksheet>"],
        "xl/sharedStrings.xml": [b"<sst><si><t>", shared_string, b"</t></si></sst>"],
    }
    with zipfile.ZipFile(template) as source, open_zip(output) as destination:
        for name in sorted({*source.namelist(), *replacements}):
            with destination.open(name, "w") as member:
                member.writelines(replacements.get(name) or [source.read(name)])
    return output.getvalue()


@command_case(MAX_BYTES // MIB)
def violate_file_size_limit(directory):
    return prepare_survey(directory, b"", 8 * MAX_BYTES)


@command_case(MAX_BYTES // MIB, is_slow=True)
def violate_gzip_uncompressed_size_limit(directory):
    return prepare_survey(directory, build_gzip_table(b"1,2,-50\n" * 2**21, 512))


@command_case(MAX_LINE_BYTES // MIB, is_slow=True)
def violate_line_length_limit(directory):
    return prepare_survey(directory, build_gzip_table(b"1," * 2**23, 16))


@command_case(MAX_ROWS, is_slow=True)
def violate_row_count_limit(directory):
    return prepare_survey(directory, build_gzip_table(b"1,2,\n" * 10**6, MAX_ROWS // 10**6 + 1))


@command_case(MAX_COLUMNS)
def violate_column_count_limit(directory):
    return prepare_survey(directory, b"x,y" + b",a" * 50 * MAX_COLUMNS + b"\n1,2\n")


@command_case(MAX_CELLS)
def violate_cell_count_limit(directory):
    return prepare_survey(directory, b"x,y" + b",a" * 9_998 + b"\n" + b"1,2\n" * (MAX_CELLS // 1000))


@command_case(MAX_TITLE_ROWS)
def violate_rows_before_header_limit(directory):
    return prepare_survey(directory, b"\n" * 10**7 + b"x,y,a\n1,2,-50\n")


@command_case(MAX_BYTES // MIB, is_slow=True)
def violate_workbook_uncompressed_size_limit(directory):
    return prepare_survey(directory, build_workbook([b" " * MIB] * (MAX_BYTES // MIB + 1)))


@command_case(MAX_SHEET_CELLS)
def violate_sheet_dimensions_limit(directory):
    rows = [b'<row r="1"><c r="A1"><v>1</v></c></row>', b'<row r="1000000"><c r="CA1000000"><v>1</v></c></row>']
    return prepare_survey(directory, build_workbook(rows))


@command_case(MAX_SHEET_MEMORY_BYTES // MIB, is_slow=True)
def violate_sheet_memory_limit(directory):
    return prepare_survey(directory, build_workbook([b'<row><c t="s"><v>0</v></c></row>'] * 10**5, b"a" * MIB))


@command_case(MAX_LINKS)
def violate_packet_table_link_count_limit(directory):
    return prepare_links(directory, [PACKET_HEADER, *(f"0,1,2,-50,{channel}" for channel in range(2 * MAX_LINKS))])


@command_case(MAX_CELLS, is_slow=True)
def violate_packet_table_cell_count_limit(directory):
    """The first frame has every link, and each later frame has one."""
    pairs = permutations(range(1, 13), 2)
    first_frame = (f"0,{sender},{receiver},-50,{channel}" for sender, receiver in pairs for channel in range(120))
    later_frames = (f"{time_s},1,2,-50,0" for time_s in range(1, 10**5))
    return prepare_links(directory, [PACKET_HEADER, *first_frame, *later_frames], node_count=12)


@command_case(MAX_WAYPOINT_PEOPLE)
def violate_waypoint_person_count_limit(directory):
    command = prepare_links(directory, ["time_s,1>2,2>3,3>1", *(f"{time_s},-50,-51,-52" for time_s in range(1000))])
    rows = "".join(f"{index},1,1,{index}\n" for index in range(10**5))
    path = write_file(directory / "waypoints.csv", "time_s,x_m,y_m,person\n" + rows)
    return [*command, "--walk", directory / "links.csv", "--waypoints", path]
