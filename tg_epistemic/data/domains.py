"""Data sets with several domains, such as Office-31 and Office-Home."""

from pathlib import Path

from tg_epistemic.data.directories import list_subdirectories, read_class_folders
from tg_epistemic.data.images import EXTENSIONS, ImageSet
from tg_epistemic.data.labeled_samples import LabeledSamples
from tg_epistemic.data.lists import read_list
from tg_epistemic.knowledge.names import find_collisions, normalize_name
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike


def read_domains(root: PathLike) -> dict[str, ImageSet]:
    """Reads `root/<domain>/[images/]<class>/`, or `root/[image_list/]<domain>.txt` with "path label" lines.

    Every domain gets the same `classes`, the union of all. They are matched by name, whatever the letter
    case and the separators, so a class that one domain lacks shifts no labels.

    Args:
        root: The directory of the domains.
    """
    directories = list_subdirectories(root)
    candidates = sorted([*Path(root).glob("[!.]*.txt"), *Path(root).glob("image_list/[!.]*.txt")])
    lists = [file for file in candidates if _is_image_list(file)]
    if len(lists) > 1:
        domains = {file.stem: read_list(file, root) for file in lists}
    else:
        domains = {directory.name: read_class_folders(directory) for directory in directories}
    if len(domains) < 2:
        raise ValueError(f"{root} needs at least two domains, as <domain>/<class>/ directories or <domain>.txt lists.")
    return align_classes(domains)


def _is_image_list(file: Path) -> bool:
    text = file.read_bytes().lower()
    return not file.stem.lower().startswith("readme") and any(extension.encode() in text for extension in EXTENSIONS)


def align_classes[Samples: LabeledSamples](domains: dict[str, Samples]) -> dict[str, Samples]:
    """Gives every domain the sorted union of the classes, matched by `normalize_name`."""
    name_by_key: dict[str, str] = {}
    for domain, images in domains.items():
        if collisions := find_collisions(images.classes, map(normalize_name, images.classes)):
            raise ValueError(
                f"{domain} spells one class in several ways: {format_items(collisions)}. Merge or rename them."
            )
        for name in images.classes:
            name_by_key.setdefault(normalize_name(name), name)
    classes = sorted(name_by_key.values())
    return {
        domain: images.replace_labels(
            images.labels, [name_by_key[normalize_name(name)] for name in images.classes]
        ).with_classes(classes)
        for domain, images in domains.items()
    }


def require_same_classes[Samples: LabeledSamples](domains: dict[str, Samples]) -> dict[str, Samples]:
    """Raises a `ValueError` if a domain has no samples of a class that another has."""
    classes = {name for images in domains.values() for name in images.get_present_classes()}
    missing_classes = {name: sorted(classes - set(images.get_present_classes())) for name, images in domains.items()}
    if any(missing_classes.values()):
        details = "; ".join(
            f"{name} lacks {format_items(missing)}" for name, missing in missing_classes.items() if missing
        )
        raise ValueError(
            f"The domains have different classes: {details}. Rename the directories, or pass `common_classes=True`."
        )
    return keep_common_classes(domains)


def keep_common_classes[Samples: LabeledSamples](domains: dict[str, Samples]) -> dict[str, Samples]:
    """Keeps the classes that every domain has."""
    classes = set.intersection(*(set(images.get_present_classes()) for images in domains.values()))
    common_classes = [name for name in next(iter(domains.values())).classes if name in classes]
    if not common_classes:
        raise ValueError("No class is in every domain.")
    return {name: images.with_classes(common_classes) for name, images in domains.items()}
