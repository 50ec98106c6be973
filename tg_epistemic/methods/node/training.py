"""The standard full-batch training loop for node classification."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from tg_epistemic.methods.heads import HeadFactory
from tg_epistemic.methods.node.inputs import FeatureScaler, to_csr
from tg_epistemic.methods.problem import FitResult, Problem
from tg_epistemic.training.heads import compute_head_loss
from tg_epistemic.utils.messages import check_positive

Edges = tuple[Tensor, ...]
_EARLY_STOPPING_EPOCHS = 100


@dataclass(frozen=True)
class GNNTrainer:
    """Trains a model with Adam, and keeps the epoch with the best validation accuracy, if there are such labels.

    Attributes:
        make: Builds the model from `in_channels` and `out_channels`.
        head: Classifies the model's output. Without it, the output is the logits.
        hidden_channels: The model's `out_channels` if there is a `head`.
        lr: The learning rate.
        weight_decay: Adam's weight decay.
        epochs: The maximum number of full-batch steps. Training stops 100 steps after the best one.
        build_adjacency: Returns the model's second argument. By default it is `edge_index`.
        precompute: Maps the scaled features and the graph to the input of a model that takes no edges. Such a model
            is evaluated on the labelled nodes only.
        sparse_dropout: If given, a bag of words is passed as a sparse matrix, with this dropout on its entries.
    """

    make: Callable[..., nn.Module]
    head: HeadFactory | None = None
    hidden_channels: int = 64
    lr: float = 0.01
    weight_decay: float = 5e-4
    epochs: int = 200
    build_adjacency: Callable[[Data], Tensor] | None = None
    precompute: Callable[[Tensor, Data], Tensor] | None = None
    sparse_dropout: float | None = None

    def __post_init__(self) -> None:
        check_positive(hidden_channels=self.hidden_channels, lr=self.lr, epochs=self.epochs)

    def __call__(self, problem: Problem) -> FitResult:
        graph = problem.get_graph()
        scaler = FeatureScaler(graph.x)
        model, head = self._build_modules(problem)
        x, edges = self._prepare_inputs(model, scaler, graph)
        val_mask = graph.get("val_mask", torch.zeros_like(graph.train_mask))
        rows = graph.train_mask | val_mask if self.precompute else slice(None)
        x = self._compress(x[rows], scaler)
        epoch = self._train(model, head, x, edges, graph.y[rows], graph.train_mask[rows], val_mask[rows])

        @torch.no_grad()
        def compute_logits(test_graph: Data) -> Tensor:
            test_x, test_edges = self._prepare_inputs(model, scaler, test_graph)
            return head(model(self._compress(test_x, scaler), *test_edges))

        selection = f"the best epoch on {int(val_mask.sum())} validation labels" if val_mask.any() else "last epoch"
        return FitResult(compute_logits, config={"epoch": epoch, "selection": selection})

    def _build_modules(self, problem: Problem) -> tuple[nn.Module, nn.Module]:
        x = problem.get_graph().x
        out_channels = problem.num_classes if self.head is None else self.hidden_channels
        if "out_channels" in inspect.signature(self.make).parameters:
            model = self.make(x.size(1), out_channels=out_channels)
        else:
            model = self.make(x.size(1), out_channels)
        if not isinstance(model, nn.Module):
            raise TypeError(f"`make` must return a torch.nn.Module (got {type(model).__name__}).")
        head = nn.Identity() if self.head is None else self.head.build(out_channels, problem, projected=True)
        return model.to(x.device), head.to(x.device)

    def _prepare_inputs(self, model: nn.Module, scaler: FeatureScaler, graph: Data) -> tuple[Tensor, Edges]:
        x = scaler(graph.x)
        if self.precompute is not None:
            return self.precompute(x, graph), ()
        if self.build_adjacency is not None:
            return x, (self.build_adjacency(graph),)
        if graph.edge_weight is not None and list(inspect.signature(model.forward).parameters)[2:3] == ["edge_weight"]:
            return x, (graph.edge_index, graph.edge_weight)
        return x, (graph.edge_index,)

    def _compress(self, x: Tensor, scaler: FeatureScaler) -> Tensor:
        return to_csr(x) if scaler.is_sparse and self.sparse_dropout is not None else x

    def _drop_entries(self, x: Tensor) -> Tensor:
        if not x.is_sparse_csr or not self.sparse_dropout:
            return x
        dropped = x.clone()
        F.dropout(dropped.values(), self.sparse_dropout, inplace=True)
        return dropped

    def _train(
        self,
        model: nn.Module,
        head: nn.Module,
        x: Tensor,
        edges: Edges,
        y: Tensor,
        train_mask: Tensor,
        val_mask: Tensor,
    ) -> int:
        """Leaves the modules in eval mode with the selected epoch's state, and returns that epoch."""
        modules = nn.ModuleList([model, head])
        optimizer = torch.optim.Adam(modules.parameters(), self.lr, weight_decay=self.weight_decay)
        train_index = train_mask.nonzero().squeeze(1)
        val_index = val_mask.nonzero().squeeze(1)
        best_epoch = self.epochs
        best_correct_count = -1
        best_state = None
        for epoch in range(1, self.epochs + 1):
            modules.train()
            optimizer.zero_grad()
            features = model(self._drop_entries(x), *edges)[train_index]
            compute_head_loss(head, head(features), y[train_index], features).backward()
            optimizer.step()
            modules.eval()
            if not len(val_index):
                continue
            with torch.no_grad():
                correct_count = int((head(model(x, *edges)[val_index]).argmax(1) == y[val_index]).sum())
            if epoch - best_epoch > _EARLY_STOPPING_EPOCHS:
                break
            if correct_count > best_correct_count:
                best_epoch = epoch
                best_correct_count = correct_count
                best_state = copy.deepcopy(modules.state_dict())
        if best_state is not None:
            modules.load_state_dict(best_state)
        return best_epoch
