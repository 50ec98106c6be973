"""Creates and saves figures in the project's style."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tg_epistemic.utils.storage import PathLike, write_atomically

# The dark colours of tab20, then the light ones, without its two greys.
COLORS = [matplotlib.colormaps["tab20"](i) for i in (*range(0, 20, 2), *range(1, 20, 2)) if i not in (14, 15)]
_STYLE = {
    "text.parse_math": False,  # A class may be named $x_1$.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextmanager
def create_figure(path: PathLike | None, width: float, height: float) -> Iterator[Figure]:
    """A figure of that size in inches, which is saved to `path` once it is drawn."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        if path is not None:
            with write_atomically(path) as temporary_path:
                figure.savefig(temporary_path, format=Path(path).suffix[1:].lower() or "png")
