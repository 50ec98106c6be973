"""Small synthetic data that several test files share."""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn

from tg_epistemic import EGLayer, KnowledgeGraph
from tg_epistemic.backbones import Backbone, Preprocessing

NAMES = "ant bee cat dog eel fox gnu hen ibis jay kiwi lynx".split()  # noqa: SIM905


def create_knowledge(class_count=6, channels=5, dtype=torch.float32):
    z = torch.randn(class_count, channels, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return KnowledgeGraph.from_embeddings(z.to(dtype))


def sample_clusters(class_count=6, channels=16, per_class=10, noise=0.5, seed=0, dtype=torch.float32):
    """Features around centres that do not depend on the seed."""
    centers = torch.randn(class_count, channels, generator=torch.Generator().manual_seed(99)) + 1
    y = torch.arange(class_count).repeat(per_class)
    x = centers[y] + noise * torch.randn(len(y), channels, generator=torch.Generator().manual_seed(seed))
    return x.to(dtype), y


def create_related_knowledge(class_count=40):
    """Knowledge that says something about `sample_related_classes`."""
    return create_knowledge(class_count, 3, torch.float64)


def sample_related_classes(class_count=40, channels=16, per_class=None, noise=2.0, seed=0):
    """Classes whose centres follow their vectors in part. By default they have one, two or three samples."""
    generator = torch.Generator().manual_seed(7)
    projection = torch.randn(3, channels, generator=generator, dtype=torch.float64)
    centers = create_related_knowledge(class_count).embeddings @ projection
    centers += torch.randn(class_count, channels, generator=generator)
    y = torch.arange(class_count).repeat_interleave(per_class or 1 + torch.arange(class_count) % 3)
    return centers[y] + noise * torch.randn(len(y), channels, generator=torch.Generator().manual_seed(seed)), y


def create_filled_head(class_count=6, channels=16, dtype=torch.float32, **options):
    head = EGLayer(channels, create_knowledge(class_count, dtype=dtype), dtype=dtype, **options)
    head.update(*sample_clusters(class_count, channels, dtype=dtype))
    return head


def compute_accuracy(head, x, y):
    with torch.no_grad():
        return (head(x).argmax(1) == y).float().mean().item()


def draw_pattern(name, index, brightness=0):
    """A 16 px image: the class's own pattern of blocks, with noise."""
    half = np.random.default_rng(list(name.encode())).uniform(40, 200, (4, 2, 3))
    blocks = np.concatenate([half, half[:, ::-1]], 1).repeat(4, 0).repeat(4, 1)  # Flips leave it as it is.
    noise = np.random.default_rng([index, brightness, *name.encode()]).normal(0, 20, blocks.shape)
    return (blocks + noise + brightness).clip(0, 255).astype(np.uint8)


def write_classes(directory, names=NAMES[:4], per_class=6, brightness=0):
    for name in names:
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            Image.fromarray(draw_pattern(name, index, brightness)).save(directory / name / f"{index}.png")
    return directory


def write_domains(directory, names=NAMES[:4], per_class=6):
    write_classes(directory / "day", names, per_class)
    write_classes(directory / "dusk", names, per_class, brightness=15)
    return directory


def write_vectors(path, names=NAMES):
    rows = {name: np.random.default_rng(list(name.encode())).normal(size=8) for name in names}
    path.write_text("".join(f"{name} {' '.join(f'{v:.4f}' for v in row)}\n" for name, row in rows.items()), "utf-8")
    return path


def create_pooling_backbone(classifier=None):
    """Its features are the pattern's 48 block colours."""
    network = nn.Sequential(nn.AvgPool2d(4), nn.Flatten())
    return Backbone("pooling", network, Preprocessing(16, crop_fraction=1.0), classifier)


def write_tiny_open_clip(directory, resize_mode="shortest"):
    """The backbone name of a small CLIP with random weights."""
    import open_clip
    from safetensors.torch import save_file

    config = {
        "embed_dim": 24,
        "vision_cfg": {"image_size": 16, "layers": 1, "width": 32, "head_width": 16, "patch_size": 4},
        "text_cfg": {"width": 16, "heads": 2, "layers": 1},
    }
    directory.mkdir()
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    settings = {"model_cfg": config, "preprocess_cfg": {"resize_mode": resize_mode}}
    (directory / "open_clip_config.json").write_text(json.dumps(settings))
    return f"open_clip/local-dir:{directory}"


def write_tiny_transformers_model(directory, kind):
    """The directory of a small CLIP or SigLIP with random weights, which reads text letter by letter."""
    import transformers

    letters = [*"abcdefghijklmnopqrstuvwxyz.,"]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    directory.mkdir()
    (directory / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (directory / "merges.txt").write_text("#version: 0.2\n")
    transformers.CLIPTokenizer.from_pretrained(directory, model_max_length=40).save_pretrained(directory)
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=layers | ends | {"vocab_size": len(tokens), "max_position_embeddings": 40},
        vision_config=layers | {"image_size": 32, "patch_size": 8},
    )
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    square = {"height": 32, "width": 32}
    if kind == "clip":
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=square).save_pretrained(directory)
    else:
        transformers.SiglipImageProcessor(size=square).save_pretrained(directory)
    return str(directory)
