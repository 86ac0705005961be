"""Sphinx configuration for `make docs`."""

import sys
from pathlib import Path

import radioscape

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the extension in tools/

project = "Radioscape"
release = radioscape.__version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_click",
    "tools.protobuf_reference",
]

default_role = "literal"  # docstrings and help text quote code with single backticks
highlight_language = "text"
smartquotes = False  # they would turn the -- of an option into a dash
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_mock_imports = ["onnx", "torch"]  # the manual builds without the `learn` extra
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]  # allows several names in one entry
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Radioscape {release}"
html_copy_source = False
html_show_copyright = False
