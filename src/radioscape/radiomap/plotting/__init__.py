"""Heat maps and error plots. User-supplied names are drawn with `parse_math=False`, so they are not parsed as TeX."""
