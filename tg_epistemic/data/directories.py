"""Finding images in directories. A layout that can be read in two ways is refused."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from tg_epistemic.data.class_splits import normalize_split_name
from tg_epistemic.data.images import EXTENSIONS, UNSUPPORTED_EXTENSIONS, ImageSet, encode_labels, normalize_unicode
from tg_epistemic.knowledge.names import NameIndex, find_collisions, normalize_name
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike

# The metadata directories of archivers, operating systems and network drives.
_IGNORED_NAMES = {
    *("__macosx", "__pycache__", "lost+found", "$recycle.bin", "system volume information"),
    *("@eadir", "@__thumb", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"),
}
_OUTPUT_FILE_NAMES = ("model.json", "results.jsonl")


def _list_entries(directory: PathLike) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as scan:
        entries = [entry for entry in scan if entry.name[0] != "." and entry.name.lower() not in _IGNORED_NAMES]
    if broken_links := [entry.path for entry in entries if entry.is_symlink() and not os.path.exists(entry.path)]:
        raise FileNotFoundError(
            f"These links are broken: {format_items(broken_links, limit=3)}. Repair or remove them."
        )
    return sorted(entries, key=lambda entry: entry.name)


def _is_output(directory: PathLike) -> bool:
    """Returns whether `directory` is a saved model or a run, or holds only those. Their plots are not data."""
    if any(os.path.isfile(os.path.join(directory, name)) for name in _OUTPUT_FILE_NAMES):
        return True
    with os.scandir(directory) as scan:
        results = (entry.is_dir(follow_symlinks=False) and _is_output(entry) for entry in scan if entry.name[0] != ".")
        return next(results, False) and all(results)


def check_not_data(output_directory: PathLike, root: PathLike) -> None:
    """Refuses an output directory that holds images of the data in `root`, which would then be skipped."""
    is_in_root = Path(root).resolve() in Path(output_directory).resolve().parents
    is_data = is_in_root and os.path.isdir(output_directory) and not _is_output(output_directory)
    if is_data and any(find_images(output_directory)):
        raise ValueError(f"{output_directory} holds images of the data. Choose another output directory.")


def list_subdirectories(directory: PathLike) -> list[Path]:
    """Returns the subdirectories in sorted order, without hidden ones, metadata and this package's outputs."""
    if not os.path.isdir(directory):
        raise FileNotFoundError(f"There is no directory {directory}.")
    return [Path(entry.path) for entry in _list_entries(directory) if entry.is_dir() and not _is_output(entry)]


def find_images(path: PathLike) -> Iterator[str]:
    """Yields `path` if it is a file, and otherwise every image in it, recursively."""
    if not os.path.isdir(path):
        yield os.fspath(path)
        return
    entries = _list_entries(path)
    readable_stems = None
    for entry in entries:
        name = entry.name.lower()
        if entry.is_dir():
            yield from () if _is_output(entry) else find_images(entry.path)
        elif name.endswith(UNSUPPORTED_EXTENSIONS):
            # A raw file beside a JPEG of the same name is the same photo.
            if readable_stems is None:
                readable_stems = {Path(other.name.lower()).stem for other in entries if _is_readable(other.name)}
            if Path(name).stem not in readable_stems:
                yield entry.path
        elif name.endswith(EXTENSIONS):
            yield entry.path


def _is_readable(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and not name.lower().endswith(UNSUPPORTED_EXTENSIONS)


def read_class_folders(root: PathLike, only: Sequence[str] | None = None, allow_empty: bool = False) -> ImageSet:
    """Lists the images in `root/[images/]<class>/`.

    Args:
        root: The directory of class directories.
        only: Read only these classes.
        allow_empty: Whether an empty directory is a class without images. Otherwise it is an error.
    """
    root = _find_class_root(Path(root))
    directories = list_subdirectories(root)
    if not directories:
        raise ValueError(f"{root} has no class directories. The layout is {root}/<class>/<image>.")
    if only is not None:
        names_by_key = {normalize_name(name): name for name in only}
        directories = [directory for directory in directories if normalize_name(directory.name) in names_by_key]
        present_keys = {normalize_name(directory.name) for directory in directories}
        if missing_names := [name for key, name in names_by_key.items() if key not in present_keys]:
            raise ValueError(f"{root} has no directory for the classes {format_items(missing_names)}.")
    names = [directory.name for directory in directories]
    if collisions := find_collisions(names, map(normalize_unicode, names)):
        raise ValueError(
            f"{root} has directories whose names differ only in their Unicode form: {format_items(collisions)}."
        )
    images = {directory: list(find_images(directory)) for directory in directories}
    if only is None:
        _check_directories_are_classes(root, images)
    imageless = [directory for directory, paths in images.items() if not paths]
    if empty_names := [directory.name for directory in imageless if not allow_empty or _list_entries(directory)]:
        raise ValueError(
            f"These class directories in {root} hold no images: {format_items(empty_names)}. Fill or remove them."
        )
    labels, classes = encode_labels((directory.name for directory, paths in images.items() for _ in paths), names)
    return ImageSet([path for paths in images.values() for path in paths], labels, classes)


def read_splits(root: PathLike, allow_empty: bool = False) -> dict[str, ImageSet]:
    """Reads `train`, and any `val` and `test`, from `root/<split>/<class>/`. Plain class directories are all `train`.

    All splits get the classes of `train`. A `val` or `test` without class directories has no labels, and is skipped.
    """
    directories = [path for path in list_subdirectories(_find_class_root(Path(root))) if any(find_images(path))]
    by_split = {normalize_split_name(directory.name) or "": directory for directory in directories}
    has_only_splits = "" not in by_split and len(by_split) == len(directories)
    if not (has_only_splits and "train" in by_split and list_subdirectories(by_split["train"])):
        return {"train": read_class_folders(root, allow_empty=allow_empty)}
    splits = {
        split: read_class_folders(directory, allow_empty=allow_empty)
        for split, directory in by_split.items()
        if list_subdirectories(directory)
    }
    classes = splits["train"].classes
    class_index = NameIndex(classes)
    for split, images in splits.items():
        if new_names := [name for name in images.get_present_classes() if class_index.get(name) is None]:
            raise ValueError(
                f"{by_split[split]} has classes that {by_split['train']} lacks: {format_items(new_names)}."
            )
        labels = torch.tensor([class_index.get(name) or 0 for name in images.classes], device="cpu")[images.labels]
        splits[split] = images.replace_labels(labels, classes)
    return splits


def _find_class_root(root: Path) -> Path:
    """Returns `root/images` if the images are there, and otherwise `root`."""
    directories = list_subdirectories(root)
    nested = next((directory for directory in directories if directory.name.lower() == "images"), None)
    if nested is None:
        return root
    if other_names := [path.name for path in directories if path != nested and any(find_images(path))]:
        raise ValueError(
            f"{root} has images both in {nested.name!r} and in {format_items(other_names, limit=3)}. If the class "
            f"directories are in {nested}, pass that. Otherwise move it away, or rename it if it is a class."
        )
    return nested if any(find_images(nested)) else root


def _check_directories_are_classes(root: Path, images: dict[Path, list[str]]) -> None:
    """Refuses directories that are splits or domains, and images that are in no class."""
    children = {directory: _find_image_subdirectories(directory, paths) for directory, paths in images.items()}
    splits = [directory for directory in images if normalize_split_name(directory.name)]
    if not len(splits) == len(images) > 1:
        splits = [directory for directory in splits if len(children[directory]) > 1]
    if splits:
        example = next(
            (directory for directory in splits if normalize_split_name(directory.name) == "train"), splits[0]
        )
        raise ValueError(
            f"{root} holds the splits {format_items(directory.name for directory in splits)}, which are not classes. "
            f"Pass a directory of class directories, such as {example}."
        )
    name_counts = Counter(name for names in children.values() for name in names)
    for directory, names in children.items():
        if len(names) > 1 and (len(children) == 1 or any(name_counts[name] > 1 for name in names)):
            raise ValueError(
                f"The directories in {root} seem to hold class directories, not to be classes: {directory.name!r} has "
                f"{format_items(sorted(names), limit=3)}. Pass one of them, such as {directory}. "
                "If they are the classes, move their images up out of the subdirectories."
            )
    file_names = [entry.name for entry in _list_entries(root) if entry.is_file()]
    if image_names := [name for name in file_names if name.lower().endswith(EXTENSIONS)]:
        raise ValueError(
            f"These images in {root} are in no class directory: {format_items(image_names, limit=3)}. Move them."
        )


def _find_image_subdirectories(directory: Path, paths: list[str]) -> set[str]:
    """Returns the names of the subdirectories that hold the images `paths`, if most are in a subdirectory."""
    counts: Counter[str] = Counter()
    for parent, count in Counter(path.rpartition(os.sep)[0] for path in paths).items():
        parts = [part for part in Path(parent).relative_to(directory).parts if part.lower() != "images"]
        counts[parts[0].lower() if parts else ""] += count
    return set(counts) - {""} if 2 * counts[""] < len(paths) else set()
