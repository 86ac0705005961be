"""The child process of `load_sheets`: a workbook on standard input becomes JSON on standard output."""

import csv
import io
import json
import sys


def main(
    import_paths: list[str], sheet: str | None, max_sheets: int, max_cells: int, max_bytes: int, max_cpu_s: int
) -> None:
    """Apply the resource limits, then write the CSV text of `sheet`, or of the visible sheets, as JSON by name."""
    if sys.platform == "linux":
        import resource

        limits = {resource.RLIMIT_DATA: max_bytes, resource.RLIMIT_CPU: max_cpu_s, resource.RLIMIT_CORE: 0}
        for resource_id, limit in limits.items():
            if not 0 <= resource.getrlimit(resource_id)[0] <= limit:
                resource.setrlimit(resource_id, (limit, limit))
    sys.path += import_paths
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    workbook = CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read()))
    visible_names = [
        metadata.name for metadata in workbook.sheets_metadata if metadata.visible == SheetVisibleEnum.Visible
    ]
    matches = [name for name in workbook.sheet_names if name.strip().casefold() == (sheet or "").strip().casefold()]
    texts: dict[str, str | None] = dict.fromkeys(visible_names)
    for name in visible_names[:max_sheets] if sheet is None else matches[:1]:
        worksheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        last_row, last_column = worksheet.end or (0, 0)
        if (last_row + 1) * (last_column + 1) > max_cells:
            raise MemoryError
        output = io.StringIO()
        csv.writer(output).writerows(
            [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
            for row in worksheet.to_python(skip_empty_area=False)
        )
        texts[name] = output.getvalue()
    sys.stdout.write(json.dumps(texts))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
