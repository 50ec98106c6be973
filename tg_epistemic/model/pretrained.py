"""Reloading a model from transformers whose classifier was replaced."""

from pathlib import Path
from typing import Any

from safetensors import safe_open

from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.nn import EGLayer, replace_classifier
from tg_epistemic.nn.migration import migrate_options
from tg_epistemic.nn.transformers_loss import set_label_names


def load_pretrained(
    model_class: Any, directory: str | Path, knowledge: KnowledgeGraph, **parts: Any
) -> tuple[Any, EGLayer]:
    """The model that `save_pretrained` or `Trainer` wrote after `replace_classifier`, and its head.

    `from_pretrained` alone would give it a new linear classifier. The model is in eval mode.

    Args:
        model_class: A class from transformers, such as `AutoModelForImageClassification`.
        directory: Where the model was saved.
        knowledge: The classes that the head was built with. Classes that were added later come from the directory.
        **parts: Any `kernel`, `memory`, `amendment`, `conv` or `class_conv` that the head was built with. Its
            options come from the directory.
    """
    import transformers

    files = sorted(Path(directory).glob("model*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{directory} has no model.safetensors. Save the model with model.save_pretrained.")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would report the head's weights as unused.
    try:
        model, report = model_class.from_pretrained(directory, output_loading_info=True)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if not hasattr(model.config, "eg_options"):
        raise ValueError(f"The model in {directory} has no EGLayer. Load it with from_pretrained.")
    head = replace_classifier(model, knowledge, **(migrate_options(model.config.eg_options) | parts))
    if missing := sorted(set(report["missing_keys"]) & model.state_dict().keys()):
        raise ValueError(f"The model in {directory} lacks the weights {', '.join(missing)}.")
    prefix = next(f"{name}." for name, module in model.named_modules() if module is head)
    state: dict[str, Any] = {}
    for file in files:
        with safe_open(file, "pt") as saved:
            names = [name for name in saved.keys() if name.startswith(prefix)]  # noqa: SIM118
            state |= {name.removeprefix(prefix): saved.get_tensor(name) for name in names}
    head.load_state_dict(state)
    set_label_names(model, head)
    return model, head
