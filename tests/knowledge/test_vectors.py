import gzip
import zipfile

import pytest
import torch
from torch.testing import assert_close

from tg_epistemic import KnowledgeGraph
from tg_epistemic.knowledge import class_vectors, text_encoder, wordnet
from tg_epistemic.knowledge.vectors import read_descriptions

TEXT = "alarm 1 0\nclock 0 1\ntooth 2 0\nbrush 0 4\nkiller 3 3\nwhale 1 5\nbackpack 7 1\ncafé 9 9\n"
NAMES = ["Alarm_Clock", "ToothBrush", "killer+whale", "back_pack", "Café"]
EXPECTED = torch.tensor([[0.5, 0.5], [1, 2], [2, 4], [7, 1], [9, 9]])


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "8 2\n" + TEXT,
        "\ufeff" + TEXT,
        TEXT.replace("\n", " \r\n"),
        TEXT.replace(" ", "\t"),
        TEXT.replace("\n", "\n\n").strip(),
        "alarm bell 5 5\n. . . 6 6\n" + TEXT,
    ],
    ids=["plain", "header", "bom", "crlf", "tabs", "blank lines", "tokens with spaces"],
)
@pytest.mark.parametrize("suffix", [".txt", ".txt.gz", ".zip"])
def test_vector_file_variants_give_equal_vectors(text, suffix, tmp_path):
    path = tmp_path / f"vectors{suffix}"
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("vectors.vec", text)
    else:
        path.write_bytes(gzip.compress(text.encode()) if suffix.endswith("gz") else text.encode())
    assert_close(KnowledgeGraph.from_names(NAMES, path).embeddings, EXPECTED)


def test_truncated_files_are_refused(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT + "zebra 0.5", "utf-8")
    (tmp_path / "a.gz").write_bytes(gzip.compress(TEXT.encode())[:-12])
    for name in ("a.txt", "a.gz"):
        with pytest.raises(ValueError, match="truncated"):
            class_vectors(["clock"], name)


def test_missing_and_equal_vectors_are_named_and_can_be_described(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    with pytest.raises(ValueError, match=r"no vector for the classes 'zzyzx'.*descriptions"):
        KnowledgeGraph.from_names(["clock", "zzyzx"], "a.txt")
    with pytest.raises(ValueError, match=r"same vector: \['alarm_clock', 'clock_alarm'\].*descriptions"):
        KnowledgeGraph.from_names(["alarm_clock", "clock_alarm"], "a.txt")
    (tmp_path / "d.csv").write_text("My classes\r\nDescription;Class\r\n\r\nkiller\xa0whale;Zzy_Zx\r\n", "utf-8-sig")
    assert KnowledgeGraph.from_names(["zzyzx"], "a.txt", read_descriptions("d.csv")).embeddings.tolist() == [[2, 4]]


def test_standard_data_sets_work_with_glove(data, glove):
    with pytest.warns(UserWarning):
        home = KnowledgeGraph.from_names((data / "lists/office-home-classes.txt").read_text().split(), glove)
        imagenet = KnowledgeGraph.from_names(wordnet.get_imagenet_ids(), glove)
    assert len(home) == 65
    assert len(imagenet) == 1000
    assert imagenet.notes["n02105505"] == "from its gloss"


def test_each_text_is_encoded_once(monkeypatch):
    asked = []

    class Encoder:
        def encode(self, texts, **_):
            asked.extend(texts)
            return [[len(text), 1.0] for text in texts]

    monkeypatch.setattr(text_encoder, "_load_model", lambda _: Encoder())
    class_vectors(["Alarm_Clock"])
    assert class_vectors(["n01443537", "alarm clock"]).values[1].tolist() == [11, 1]
    assert asked[0] == "alarm clock"
    assert asked[1].startswith("goldfish, Carassius auratus: small")
    assert len(asked) == 2


def test_default_encoder_relates_names(data):
    adjacency = KnowledgeGraph.from_names(["cat", "dog", "laptop_computer", "DesktopComputer"]).adjacency()
    assert (adjacency - torch.eye(4)).argmax(1).tolist() == [1, 0, 3, 2]


@pytest.mark.parametrize("edition", [1000, 11221, 11821, 21841, 21843])
def test_imagenets_classes_need_no_wordnet(edition, monkeypatch):
    monkeypatch.setattr(wordnet, "_read_corpus_file", lambda name: pytest.fail(f"WordNet's {name} was read"))
    assert all(wordnet.get_concept(wnid).lemmas for wnid in wordnet.get_imagenet_ids(edition))


@pytest.mark.parametrize("row", ["zebra 1", "zebra 1 x", "zebra 1,5 2,5", "zebra 0.5 1 2", "zebra", "zebra nan 1"])
def test_malformed_first_row_is_an_error(row, tmp_path):
    (tmp_path / "a.txt").write_text(f"{row}\n{TEXT}", "utf-8")
    with pytest.raises(ValueError, match="line 1: expected a word and 2 finite numbers"):
        class_vectors(["clock"], "a.txt")
