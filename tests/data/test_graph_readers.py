import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from graph_samples import WordEncoder, make_graph
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData
from torch_geometric.datasets import KarateClub

from tg_epistemic.data import read_graph
from tg_epistemic.data.graph_tables import read_graph_tables
from tg_epistemic.data.graphs import find_graphs

NODES = 'id,label,text\np1,1,"""Quoted"", she said"\np2,-1,plain\n007,0,"two\nlines"\n'
EDGES = "source,target\np1,007\n"
CLASSES = "label,name\n0,ant\n1,bee\n"


def write_tables(**tables):
    Path("graph").mkdir(exist_ok=True)
    for name, text in ({"nodes": NODES, "edges": EDGES, "classes": CLASSES} | tables).items():
        if text is not None:
            Path("graph", f"{name}.csv").write_text(text, encoding="utf-8")
    return "graph"


def check_reference_graph(tables):
    assert tables.node_ids == ["p1", "p2", "007"]
    assert tables.texts == ['"Quoted", she said', "plain", "two lines"]
    assert tables.y.tolist() == [1, -1, 0]
    assert tables.edge_index.tolist() == [[0], [2]]
    assert [row.name.lower() for row in tables.classes] == ["ant", "bee"]


@pytest.mark.parametrize(
    "tables",
    [
        {},
        {"nodes": "\ufeffMy nodes\n\n" + NODES.replace("id,label,text", "Node ID,Class,Text").replace("\n", "\r\n")},
        {"nodes": NODES.replace(",1,", ",1.0,").replace(",-1,", ",,").replace(",0,", ",0.0,")},
        {"nodes": NODES.replace(",1,", ",Bee,").replace(",-1,", ",NaN,").replace(",0,", ",ant,")},
        {"nodes": NODES.replace(",1,", ",Bee,").replace(",0,", ",ant,"), "classes": None},
        {"edges": "p1;007\n"},
        {"edges": ",Target,Source\n0,007,p1\n"},
    ],
)
def test_table_variants_give_one_graph(tables):
    check_reference_graph(read_graph_tables(write_tables(**tables)))


def test_unquoted_gzipped_tsv_keeps_literal_quotes():
    write_tables(nodes=None)
    text = 'id\tlabel\ttext\np1\t1\t"Quoted", she said\np2\t-1\tplain\n007\t0\ttwo\x0clines\n'
    Path("graph/Nodes.TSV.gz").write_bytes(gzip.compress(text.encode()))
    check_reference_graph(read_graph_tables("graph"))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"edges": EDGES + "p1,7\n"}, "edges.csv, line 3: the node table has no id '7'"),
        ({"edges": "paper,cited\np1,p2\n"}, 'must name the columns "source" and "target"'),
        ({"edges": "source,target,weight\np1,p2,-1\n"}, "line 2: the weight must be a finite number >= 0"),
        ({"nodes": NODES + "p2,0,again\n"}, "line 6: the id 'p2' is a duplicate of line 3"),
        ({"nodes": NODES + ",0,again\n"}, "line 6: the node has no id"),
        ({"nodes": NODES + "p4,2,text\n"}, r"line 6: the label must be.*\(got '2'\)"),
        ({"nodes": NODES + "p4,0,a text, unquoted\n"}, "line 6: expected 3 cells"),
        ({"nodes": "id,label,color\np1,0,red\n", "edges": None}, r"finite number \(got 'red'\)"),
        ({"nodes": NODES + "End\n"}, "line 6: expected 3 cells"),
        ({"nodes": "id,text\np1,\n"}, "the column 'text' is empty"),
        ({"edges": ""}, "edges.csv is empty"),
        ({"edges": "source;target;weight\np1;p2;1,234\n"}, "got '1,234'"),
        ({"nodes": "p1,0,words\n"}, "must have a header"),
        ({"classes": CLASSES + "1,cat\n"}, "line 4: the label '1' is a duplicate"),
        ({"classes": CLASSES + "2,bee\n"}, "different names"),
        ({"classes": "label,name,parent\n0,ant,bee\n1,bee,ant\n"}, "cycle"),
    ],
)
def test_invalid_tables_raise(tables, message):
    with pytest.raises(ValueError, match=message):
        read_graph(write_tables(**tables), WordEncoder())


def test_numeric_features_weights_and_split():
    nodes = "id,f1,label,f2,split\na,1,10,2,train\nb,3,9,4,Valid\nc,5,9,6.5,test\n"
    edges = "source;target;weight\na;b;1\nb;a;0,5\nb;c;3\nc;c;9\n"
    graph = read_graph(write_tables(nodes=nodes, edges=edges, classes=None))
    assert (graph.classes, graph.knowledge, graph.data.y.tolist()) == (["9", "10"], None, [1, 0, 0])
    assert graph.data.x.tolist() == [[1, 2], [3, 4], [5, 6.5]]
    edges = dict(zip(map(tuple, graph.data.edge_index.T.tolist()), graph.data.edge_weight.tolist(), strict=True))
    assert edges == {(0, 1): 0.5, (1, 0): 0.5, (1, 2): 1.5, (2, 1): 1.5}
    assert torch.stack([graph.data[f"{name}_mask"] for name in ("train", "val", "test")]).equal(torch.eye(3).bool())


@pytest.mark.parametrize(
    "classes",
    [
        "label,name,parent,description\n0,logic,math,\n1,logic,code,\n2,code,,programs\n",
        "label,name,parent,description\n0,logic,math,\n1,logic,2,\n2,code,,programs\n",
        "label,name,parent,description\n0,logic,math,\n1,logic,CODE,\n2,code,,programs\n",
        "label,name,path,description\n0,logic,math/logic,\n1,logic,code > logic,\n2,code,code,programs\n",
    ],
)
def test_class_table_gives_aligned_hierarchy(classes):
    encoder = WordEncoder()
    graph = read_graph(write_tables(classes=classes), encoder)
    hierarchy = graph.knowledge.hierarchy
    assert graph.classes == graph.knowledge.names == ["math/logic", "code/logic", "code"]
    edges = {(hierarchy.names[child], hierarchy.names[parent]) for child, parent in hierarchy.edge_index.T.tolist()}
    assert edges == {("math/logic", "math"), ("code/logic", "code")}
    expected = torch.tensor(encoder.encode(["logic, math", "logic, code", "code: programs", "plain"])).float()
    assert_close(torch.cat([graph.knowledge.embeddings, graph.data.x[1:2]]), expected)
    assert graph.knowledge.aligned

    graph.save("graph.npz")
    loaded = read_graph("graph.npz")
    assert (loaded.classes, loaded.node_ids, loaded.knowledge.aligned) == (graph.classes, graph.node_ids, True)
    assert_close(loaded.data.to_dict(), graph.data.to_dict())
    assert_close(loaded.knowledge.edges, graph.knowledge.edges)


def test_single_table_has_no_edges():
    Path("texts.tsv").write_text("text\tcategory\nhello\tgreeting\nbye\t\n")
    graph = read_graph("texts.tsv", WordEncoder(), classes=["farewell"])
    assert (graph.node_ids, graph.classes, graph.data.num_edges) == (["0", "1"], ["greeting", "farewell"], 0)
    assert graph.data.train_mask.tolist() == [True, False]


def test_pyg_sources_agree():
    dataset = KarateClub()
    data = dataset[0]
    adj_t = torch.zeros(34, 34).index_put(tuple(data.edge_index), torch.ones(())).to_sparse()
    np.savez("karate.npz", **{name: tensor.numpy() for name, tensor in data})
    variant = Data(data.x.to_sparse().double(), y=data.y[:, None].float(), adj_t=adj_t, train_mask=data.train_mask)
    assert len({read_graph(source).fingerprint for source in (dataset, data, "karate.npz", variant)}) == 1
    assert read_graph(dataset).data.num_edges == 156


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "`x` must be a tensor"),
        ({"x": torch.full((120, 2), torch.nan)}, "`x` must be finite"),
        ({"edge_index": torch.tensor([[0], [120]])}, r"from 0 to 119 \(got 120\)"),
        ({"y": torch.zeros(120, 3)}, "one class index for each"),
        ({"y": torch.full((120,), 0.5)}, "must hold integers"),
        ({"class_names": ["a", "b"]}, r"below 2 \(got 3\)"),
        ({"train_mask": torch.arange(5)}, "`train_mask` must be a boolean mask"),
    ],
)
def test_invalid_data_raises(change, message):
    with pytest.raises(ValueError, match=message):
        read_graph(Data(**make_graph()[0].to_dict() | change))


def test_default_train_mask_excludes_test_nodes():
    data = Data(torch.eye(4), y=torch.tensor([0, 1, -1, 1]), test_mask=torch.tensor([0, 1, 0, 0]))
    assert read_graph(data).data.train_mask.tolist() == [True, False, False, True]


def test_unsupported_sources_raise():
    with pytest.raises(TypeError, match="got HeteroData"):
        read_graph(HeteroData())
    np.savez("pickled.npz", x=np.ones((2, 2)), class_names=np.array(["a", None], object))
    with pytest.raises(ValueError, match=r"pickled\.npz.*allow_pickle"):
        read_graph("pickled.npz")


def test_real_graphs(data):
    graphs = find_graphs(data / "graphs")
    assert list(graphs) == ["arxiv2023", "banking77", "cora", "cora.npz", "cora70", "webkb_cornell", "webkb_texas"]
    cora = read_graph(graphs["cora.npz"])
    assert (cora.data.x.shape, cora.data.num_edges, len(cora.classes)) == ((2708, 1433), 10556, 7)
    tables = read_graph_tables(graphs["cora70"])
    assert (len(tables.node_ids), int((tables.y < 0).sum()), len(tables.classes)) == (11881, 187, 70)
