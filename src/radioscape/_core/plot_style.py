"""Figure creation, labels and file output that all plots share."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.figure import Figure

from radioscape._core.filesystem import check_output_path, write_atomically
from radioscape.errors import InputError

DOTS_PER_INCH = 125
_SUFFIXES = (".png", ".pdf", ".svg")


def check_plot_path(path: Path, inputs: Iterable[Path | str | None] = ()) -> None:
    """Raise InputError if `save_figure` could not write `path`. Call this before a long computation."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: a picture's name must end in one of {', '.join(_SUFFIXES)}")
    check_output_path(path, inputs)


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format given by the suffix of `path`."""
    check_plot_path(path)
    with write_atomically(path) as temporary_path, ignore_missing_glyphs():
        figure.savefig(temporary_path, dpi=DOTS_PER_INCH)


@contextmanager
def ignore_missing_glyphs() -> Iterator[None]:
    """Suppress Matplotlib's warnings about characters that the font does not have."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def sanitize_label(name: str, max_length: int = 70) -> str:
    """Return `name` with unprintable characters replaced, truncated at the start to `max_length` characters.

    Draw the result with `parse_math=False`.
    """
    text = "".join(character if character.isprintable() else "?" for character in name)
    return text if len(text) <= max_length else f"…{text[1 - max_length :]}"


def create_figure(size_inches: tuple[float, float], title: str, name: str, simulated: bool) -> Figure:
    """Return an empty figure titled with `name`, a label if the data is `simulated`, and `title`."""
    figure = Figure(figsize=size_inches, dpi=DOTS_PER_INCH, layout="compressed")
    text = f"{sanitize_label(name, 40)}{' (simulated)' * simulated}: {title}"
    figure.suptitle(text, x=0.01, ha="left", fontsize="x-large", parse_math=False)
    return figure
