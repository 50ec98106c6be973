import copy
from dataclasses import replace

import networkx as nx
import pytest
import torch
from samples import create_knowledge
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData

from tg_epistemic import Hierarchy, KnowledgeGraph
from tg_epistemic.knowledge import TextTower
from tg_epistemic.transforms import DenseHierarchy

PAIRS = {("cat", "mammal"), ("bat", "mammal"), ("bat", "flyer"), ("mammal", "animal")}
CSV = "cat,mammal\nbat,mammal\nbat,flyer\nmammal,animal\n"


def get_pairs(hierarchy):
    return {(hierarchy.names[child], hierarchy.names[parent]) for child, parent in hierarchy.edge_index.T.tolist()}


def test_given_edges_are_kept_and_scaled():
    graph = nx.DiGraph([("a", "b", {"weight": 4}), ("c", "b", {"weight": 1})])
    expected = torch.tensor([[1, 0, 0], [1, 1, 0.25], [0, 0, 1]])
    knowledge_graph = KnowledgeGraph.from_networkx(graph)
    assert_close(knowledge_graph.adjacency(), expected)
    assert_close(KnowledgeGraph.from_data(knowledge_graph.to_data()).adjacency(), expected)
    assert_close(KnowledgeGraph.from_networkx(knowledge_graph.to_networkx()).adjacency(), expected)
    assert_close(KnowledgeGraph.from_networkx(graph, "cba").adjacency(), expected.flip(0, 1))


def test_cooccurrence_matches_hand_computed_values():
    labels = torch.tensor([[1, 1], [1, 0], [1, 0], [1, 0], [0, 1]])
    assert KnowledgeGraph.from_cooccurrence(labels).adjacency().tolist() == [[1, 0.5], [1, 1]]


def test_controls_keep_the_weights_or_remove_the_edges():
    knowledge_graph = create_knowledge()
    shuffled = knowledge_graph.shuffled(1)
    assert shuffled.names == knowledge_graph.names
    assert not torch.equal(shuffled.embeddings, knowledge_graph.embeddings)
    assert_close(shuffled.adjacency().flatten().sort().values, knowledge_graph.adjacency().flatten().sort().values)
    assert_close(knowledge_graph.identity().adjacency(), torch.eye(6))


def test_invalid_knowledge_is_refused():
    with pytest.raises(ValueError, match="'b' are zero, NaN"):
        KnowledgeGraph.from_embeddings(torch.tensor([[1.0], [torch.nan]]), ["a", "b"])
    with pytest.raises(ValueError, match="not negative"):
        KnowledgeGraph.from_data(Data(torch.eye(2), torch.tensor([[0], [1]]), edge_weight=torch.tensor([-1.0])))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.csv", "\ufeffMy taxonomy\r\nChild;Parent\r\n\r\n" + CSV.replace(",", ";").replace("\n", "\r\n") + ";\r\n"),
        ("a.tsv", "parent\tchild\n" + "".join(f"{parent}\t{child}\n" for child, parent in sorted(PAIRS))),
        ("a.json", str([list(pair) for pair in sorted(PAIRS)]).replace("'", '"')),
        ("a.json", '{"cat": "mammal", "bat": "mammal", "bat ": "flyer", "mammal": "animal"}'),
    ],
)
def test_hierarchy_files(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert get_pairs(Hierarchy.from_file(name)) == PAIRS == get_pairs(Hierarchy.from_networkx(nx.DiGraph(list(PAIRS))))


def test_cycles_and_unknown_classes_are_named():
    with pytest.raises(ValueError, match="cycle through 'b', 'c'"):
        Hierarchy.from_edges([("a", "b"), ("b", "c"), ("c", "b")])
    with pytest.raises(ValueError, match="no class 'dog'"):
        Hierarchy.from_edges(PAIRS).index(["Cat", "dog"])


def test_hierarchy_edges_are_the_jaccard_similarity_of_ancestors():
    hierarchy = Hierarchy.from_edges([("a", "x"), ("b", "x"), ("x", "root"), ("c", "root")])
    knowledge_graph = KnowledgeGraph.from_hierarchy(hierarchy, embeddings=torch.eye(5))
    assert knowledge_graph.names == ["a", "b", "c"]
    assert knowledge_graph.adjacency().tolist() == [
        [1, 0.5, 0.25],
        [0.5, 1, 0.25],
        [0.25, 0.25, 1],
    ]


def test_wordnet(data):
    assert {("giraffe", "n02399000"), ("mouse.n.04", "n03277771")} < get_pairs(
        Hierarchy.from_wordnet(["giraffe", "mouse.n.04"])
    )
    with pytest.raises(ValueError, match=r"(?s)'mouse'.*mouse.n.01 or n02330245.*mouse.n.04"):
        Hierarchy.from_wordnet(["mouse"])


def test_imagenet_graph_matches_the_dgp_paper(data):
    hierarchy = Hierarchy.from_file(data / "lists/imagenet-graph-nodes.txt")
    distances = DenseHierarchy()(hierarchy.to_data()).edge_distance
    assert distances.clamp(max=4).bincount().tolist() == [32324, 32544, 32629, 30750, 71835]
    assert Hierarchy.imagenet().names[:1000] == hierarchy.names[:1000]


@pytest.mark.parametrize(
    "create_edges",
    [
        lambda adj_t: {"adj_t": adj_t},
        lambda adj_t: {"adj_t": adj_t.to_sparse()},
        lambda adj_t: {"adj_t": adj_t.to_sparse_csr()},
        lambda adj_t: {"adj_t": adj_t.to_sparse_csc()},
        lambda adj_t: {"adj": adj_t.T},
        lambda _: {"edge_index": torch.tensor([[0, 2], [1, 1]]), "edge_attr": torch.tensor([[4], [1]])},
    ],
    ids=["dense", "coo", "csr", "csc", "adj", "edge_attr"],
)
@pytest.mark.parametrize("nodes", [{"x": torch.eye(3)}, {"num_nodes": 3}], ids=["x", "no x"])
def test_from_data_reads_every_edge_format(create_edges, nodes):
    data = Data(**nodes, **create_edges(torch.tensor([[0.0, 0, 0], [4, 0, 1], [0, 0, 0]])))
    graph = KnowledgeGraph.from_data(data)
    assert graph.adjacency().tolist() == [[1, 0, 0], [1, 1, 0.25], [0, 0, 1]]
    assert graph.to_data(k=1).edge_index.tolist() == [[0], [1]]


def test_arguments_of_the_wrong_type_are_named():
    with pytest.raises(ValueError, match="got a HeteroData"):
        KnowledgeGraph.from_data(HeteroData())
    with pytest.raises(ValueError, match=r"`vectors`.*got a Tensor.*from_embeddings"):
        KnowledgeGraph.from_names(["a", "b"], torch.eye(2))


@pytest.mark.parametrize("missing", [None, float("nan"), torch.tensor(torch.nan)])
def test_missing_value_is_not_a_class_name(missing):
    pairs = [(1, missing), (2, 1.0)]
    for hierarchy in (Hierarchy.from_edges(pairs), Hierarchy.from_networkx(nx.DiGraph([(1, float("nan")), (2, 1)]))):
        assert (hierarchy.names, get_pairs(hierarchy)) == (["1", "2"], {("2", "1")})
    with pytest.raises(ValueError, match="named child"):
        Hierarchy.from_edges([(missing, "pet")])
    with pytest.raises(ValueError, match="at index 1"):
        KnowledgeGraph.from_embeddings(torch.eye(2), ["cat", missing])


@pytest.mark.parametrize(("vectors", "expected"), [(TextTower("clip", "a {}"),) * 2, (torch.nn.Linear(1, 1), None)])
def test_pickled_graph_loads_with_weights_only(vectors, expected):
    hierarchy = Hierarchy.from_edges(sorted(PAIRS))
    graph = replace(KnowledgeGraph.from_hierarchy(hierarchy, ["Cat", "bat"], embeddings=torch.eye(5)), vectors=vectors)
    torch.save({"hyper_parameters": {"knowledge": graph}}, "checkpoint.pt")
    loaded = torch.load("checkpoint.pt")["hyper_parameters"]["knowledge"]
    assert_close(loaded.adjacency(), graph.adjacency())
    assert_close(loaded.embed(["Flyer"]), graph.embed(["flyer"]))
    assert loaded.vectors == expected
    assert copy.deepcopy(graph).vectors is vectors


def test_controls_ignore_the_default_device():
    graph = create_knowledge()

    def create_controls():
        return [
            (control.embeddings, control.edges) for control in (graph.shuffled(), graph.rewired(), graph.identity())
        ]

    expected = create_controls()
    with torch.device("meta"):
        actual = create_controls()
    assert_close(actual, expected)
