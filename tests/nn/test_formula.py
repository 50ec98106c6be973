"""The default layer against docs/equations.md, transcribed class by class in NumPy."""

import numpy as np
import pytest
import torch
from samples import create_related_knowledge, sample_related_classes
from torch.testing import assert_close

from tg_epistemic import EGLayer


def apply_kernel(a, b):
    distances = ((b[:, None] - b[None]) ** 2).sum(2)
    nearest = np.sort(np.sort(distances, 1)[:, 1])
    return np.exp(-((a[:, None] - b[None]) ** 2).sum(2) / nearest[(len(b) - 1) // 2])


def compute_cosines(a, b):
    return a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))


def pass_messages(edges, m):
    n = len(m)
    degrees = edges.sum(1) - edges.diagonal()
    rows = []
    for k in range(n):
        total = sum(edges[k, j] * m[j] for j in range(n) if j != k) + degrees[k] / (n - 1) * m[k]
        rows.append(total / np.sqrt(degrees[k] * n / (n - 1) + degrees.mean() / 10))
    return rows - np.mean(rows, 0)


def estimate_posterior(m, counts, noise, amended, known):
    h = pass_messages(known, m)
    products = (h * m).sum(1)
    strength = products.sum() / (h**2).sum() * (1 - 2 * products.var(ddof=1) / len(m) / products.mean() ** 2)
    prior = strength * pass_messages(amended, m) * np.sqrt(compute_mean_degree(known) / compute_mean_degree(amended))
    b = ((m - prior) ** 2).sum(1).mean() - (noise / counts).mean()
    weight = b / (b + noise / counts)
    assert strength > 0
    assert 0.1 < weight.min() < weight.max() < 0.95
    return prior + weight[:, None] * (m - prior), b * (1 - weight)


def compute_mean_degree(edges):
    return (edges.sum(1) - edges.diagonal()).mean()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.float32, 1e-3)])
@pytest.mark.parametrize("with_grad", [False, True])
def test_the_documented_formula(dtype, tolerance, with_grad):
    samples, labels = sample_related_classes()
    head = EGLayer(16, create_related_knowledge(), cosine=True, whiten=False, dtype=dtype).eval()
    head.update(samples, labels)
    head.set_term_weights(embedding=2.0, prototype=3.0, zero_shot=0.0)
    for parameter in head.parameters():
        parameter.data.normal_()
    values = {name: parameter.detach().double().numpy() for name, parameter in head.named_parameters()}
    samples, labels, z = samples.numpy(), labels.numpy(), create_related_knowledge().embeddings.numpy()
    x, counts = samples[:5] + 0.3, np.bincount(labels)

    s = np.stack([samples[labels == k].mean(0) for k in range(40)])
    gates = 1 / (1 + np.exp(-3 - values["amendment.gates"]))
    known = apply_kernel(z, z)
    amended = (1 - np.outer(gates, gates)) * apply_kernel(s, s) + np.outer(gates, gates) * known
    noise = ((samples - s[labels]) ** 2).sum() / (len(samples) - 40)
    mu, uncertainty = estimate_posterior(s - s.mean(0), counts, noise, amended, known)

    loop = amended.sum(1).mean()
    adjacency = np.block([[amended, np.zeros((40, 5))], [apply_kernel(x, s), np.eye(5)]]) + loop * np.eye(45)
    degrees = adjacency.sum(1)
    embedded = (adjacency / np.sqrt(np.outer(degrees, degrees)) @ np.vstack([s, x]) @ values["conv.lin.weight"].T)[40:]
    others = 2 * compute_cosines(embedded, z) + x @ values["scores.weight"].T + values["scores.bias"]
    with torch.set_grad_enabled(with_grad):
        logits = head(torch.from_numpy(x).to(dtype))
    assert_close(
        logits.double(), torch.from_numpy(others + 3 * compute_cosines(x - s.mean(0), mu)), atol=tolerance, rtol=0
    )

    # By default the cosine's origin is lifted by a height h, and a query is taken to have the expected length.
    linear = EGLayer(16, create_related_knowledge(), whiten=False, dtype=dtype).eval()
    linear.load_state_dict(head.state_dict() | {"_extra_state": linear.get_extra_state()})
    norms = (mu**2).sum(1)
    squared_height = 2 * (norms.var() / norms.mean() ** 2) ** 2 * norms.mean()
    gain = np.sqrt((norms.mean() + squared_height) / (norms + squared_height) / norms.mean())
    offset = (
        squared_height * (gain - norms.mean() ** -0.5) * np.sqrt(((s - s.mean(0)) ** 2).sum(1).mean() / norms.mean())
    )
    scores = ((x - s.mean(0)) @ mu.T * gain + offset) / np.sqrt((norms + uncertainty).mean() + noise)
    with torch.set_grad_enabled(with_grad):
        logits = linear(torch.from_numpy(x).to(dtype))
    assert_close(logits.double(), torch.from_numpy(others + 3 * scores), atol=10 * tolerance, rtol=0)
