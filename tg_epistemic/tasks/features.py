"""Turning images into feature files, which every task takes in their place."""

from pathlib import Path
from typing import Any

from tg_epistemic.data.feature_sets import FeatureSet
from tg_epistemic.tasks.datasets import compute_sample_ids, read_any_layout
from tg_epistemic.tasks.inputs import Inputs, describe_backbone
from tg_epistemic.utils.messages import format_items, is_main_process
from tg_epistemic.utils.storage import PathLike


def write_features(data: PathLike, out: PathLike, overwrite: bool = False, **options: Any) -> dict[Path, FeatureSet]:
    """Writes a `.npz` file for each domain or split of `data`, or one for a directory of class directories.

    A vision-language backbone's text vectors go into the files too.

    Args:
        data: Images, in the layout of any task.
        out: The directory for the files, or the file if there is only one set.
        overwrite: Whether earlier files may be replaced.
        **options: See `Encoders`.
    """
    sets = read_any_layout(data)
    out = Path(out)
    is_single_file = out.suffix.lower() == ".npz"
    if is_single_file and len(sets) > 1:
        raise ValueError(f"{data} holds the sets {format_items(sets)}, so `out` must be a directory (got {out}).")
    if (out.parent if is_single_file else out).resolve() == Path(data).resolve():
        raise ValueError(f"`out` must not be the image directory {data}: tasks would read the features instead.")
    paths = {name: out if is_single_file else out / f"{name}.npz" for name in sets}
    if (existing := [str(path) for path in paths.values() if path.exists()]) and not overwrite:
        raise FileExistsError(f"{format_items(existing)} exist. Choose another `out`, or pass `overwrite=True`.")
    inputs = Inputs(sets.values(), None, options)
    experiment = inputs.experiment
    if not inputs.aligned and (experiment.vectors is not None or experiment.descriptions):
        raise ValueError(
            "The files hold class vectors only from the backbone's own text tower. "
            "Pass `vectors` and `descriptions` to the task that reads them."
        )
    knowledge = inputs.load_knowledge(inputs.classes) if inputs.aligned else None
    origin = describe_backbone(experiment) | {"aligned": inputs.aligned, "prompts": experiment.prompts}
    origin["pretrained"] = isinstance(experiment.backbone, str) and experiment.load_backbone().pretrained
    if inputs.aligned:
        origin["vectors"] = experiment.get_vectors_label()
    written = {}
    for name, images in sets.items():
        x = inputs.load_features(images)
        ids = compute_sample_ids(images)
        written[paths[name]] = FeatureSet(x, images.labels, images.classes, knowledge=knowledge, origin=origin, ids=ids)
        if is_main_process():
            written[paths[name]].save(paths[name])
    return written
