"""Parses the numbers of labels per class, and names the settings."""

from collections.abc import Sequence

from tg_epistemic.methods.registry import to_list

Shots = int | str | Sequence[int]
MAX_TUNING_SHOTS = 4  # As in the papers of the tuned methods, which take min(K, 4).


def parse_shots(shots: Shots) -> list[int]:
    """From a number, a list, or text such as `"1,4,16"`."""
    values = to_list(shots)
    if not values or not all(str(count).isdecimal() for count in values):
        raise ValueError(f"`shots` must be integers >= 0 (got {shots!r}).")
    return list(dict.fromkeys(map(int, values)))


def count_labelled_classes(labelled: float, num_classes: int) -> int:
    """Returns how many classes get labels, for the fraction `labelled`."""
    if num_classes < 2:
        raise ValueError(f"`data` must have at least 2 classes (got {num_classes}).")
    count = round(labelled * num_classes) if 0 < labelled <= 1 else 0
    if count == 0 or (labelled < 1 and count == num_classes):
        raise ValueError(f"`labelled` must be 1, or a fraction that splits the {num_classes} classes (got {labelled}).")
    return count


def append_shots(setting: str, shots: int | None) -> str:
    return setting if shots is None else f"{setting} {shots}-shot"
