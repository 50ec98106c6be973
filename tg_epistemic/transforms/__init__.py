"""PyG transforms and kernels that make edges."""

from tg_epistemic.transforms.dense_hierarchy import DenseHierarchy
from tg_epistemic.transforms.gaussian_edges import GaussianEdges
from tg_epistemic.transforms.kernel import CosineKernel, GaussianKernel
from tg_epistemic.utils.pyg_compatibility import patch_pyg_eval_type

patch_pyg_eval_type()  # Every package that uses PyG imports this one.

__all__ = ["CosineKernel", "DenseHierarchy", "GaussianEdges", "GaussianKernel"]
