from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import write_vectors

from tg_epistemic import Hierarchy, KnowledgeGraph
from tg_epistemic.data import Encoders
from tg_epistemic.data.class_splits import read_class_split
from tg_epistemic.knowledge.names import normalize_name, split_words
from tg_epistemic.knowledge.vectors import read_descriptions

CASES = Path(__file__).with_name("cases")
EDGES = {("cat", "pet"), ("dog", "pet")}


def read_edges(text, name="tree.csv"):
    Path(name).write_text(text, "utf-8")
    tree = Hierarchy.from_file(name)
    return {(tree.names[child], tree.names[parent]) for child, parent in tree.edge_index.T.tolist()}


@pytest.mark.parametrize(
    "header",
    [
        "category,subcategory",
        "parent_name,child_name",
        "parent,children",
        "Class,Sub-class",
        "Parent Category,Category",
        "coarse_label,fine_label",
        "# parent,child",
        "#hypernym,hyponym",
    ],
)
def test_headers_that_put_the_parent_first(header):
    assert read_edges(f"{header}\npet,cat\npet,dog\n") == EDGES


@pytest.mark.parametrize(
    "text",
    [
        "id,name,parent\n1,pet,\n2,cat,1\n3,dog,1\n",
        "id,name,parent\n1,pet,NaN\n2,cat,1.0\n3,dog,1.0\n",
        "id,name,parent_id\n0,pet,NULL\n2,cat,0\n3,dog,0\n",
        "id,name,parent_id\n1,pet,0\n2,cat,1\n3,dog,1\n",
        "id,name,parent\n1,cat,pet\n2,dog,pet\n",
        "id,category,subcategory\n1,pet,cat\n2,pet,dog\n",
        "child_id,child_name,parent_id,parent_name\n2,cat,1,pet\n3,dog,1,pet\n",
        '# Pets, as "we keep them\ncat,pet\ndog,pet\n',
        ",child,parent\n0,pet,\n1,cat,pet\n2,dog,pet\n",
        *(f"child,parent\npet,{null}\ncat,pet\ndog,pet\n" for null in ["NULL", "\\N", "NaN", "nan", "NA", "None"]),
        "id,title,parent_id\n1,pet,1\n2,cat,1\n3,dog,1\n",
        "id,name,parent_id\n900000000000000001,pet,\n900000000000000002,cat,900000000000000001\n7,dog,900000000000000001",
        "index,id,code,name,parent_code\n0,1,P,pet,\n1,2,C,cat,P\n2,3,D,dog,P\n",
        "id,name,category_id,category\n0,cat,0,pet\n1,dog,0,pet\n",
        "id,Level 1,Level 2,Level 3\n1,pet,,\n2,pet,cat,\n3,pet,dog,\n",
        "id,path\n1,pet > cat\n2,pet > dog\n",
        "My pets\nPath\npet|cat\npet|dog\n",
        "# Version 2\n1 - pet\n22 - pet > cat\n3 - pet > dog\n",
        "pet\npet|cat\npet|dog\n",
        "id\tcategory\n1\tpet\n2\tpet > cat\n3\tpet > dog\n",
        "| child | parent |\n| --- | --- |\n| cat | pet |\n| dog | pet |\n",
        "/pet/cat\n/pet/dog\n",
        "pet\ncat,pet\ndog,pet\n",
    ],
)
def test_other_columns_and_ids(text):
    assert read_edges(text) == EDGES


def test_rows_that_look_like_comments_or_headers_are_kept():
    assert read_edges("#2 pencil,pen\nbiro,pen\n") == {("#2 pencil", "pen"), ("biro", "pen")}
    assert read_edges("tag,group\nlabel,group\npin,tag\n") == {("tag", "group"), ("label", "group"), ("pin", "tag")}
    assert read_edges('[["parent", "child"], ["pet", "cat"], ["pet", "dog"]]', "tree.json") == EDGES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from,to\npet,cat\npet,dog\n", "'from', 'to', may be a header.*\"child,parent\""),
        ("category,class,subclass\nanimal,pet,cat\n", "does not tell"),
        ('parent,children\npet,"cat, dog"\n', "several classes in one cell"),
        ("id,name,parent\n1,pet,\n2,cat,1\n3,dog,7\n", "no row has the id '7'"),
        ("id,name,parent\n1,pet,\n2,cat,1\n2,dog,1\n", "line 4: the id '2' has two names"),
        ("id,name,parent\n1,cat,pet\n2,cat,toy\n3,tabby,cat\n", "'cat' may be any of the ids '1', '2'"),
        ("id,name,parent_id,parent_name\n1,pet,,\n2,cat,1,toy\n", "two names, 'pet' and 'toy'"),
        ("id,name,category_id\n1,cat,2\n2,dog,1\n", "by number"),
        ("name,parent_id,parent\na,1,kids\nb,2,kids\n", "'kids' has several ids"),
        ("child,parent\nUSA,NA\nFrance,EU\n", "'NA' may be a class"),
        ("child,parent\ncat,pet\nNaN,pet\n", "line 3: the class has no name"),
        ("category,subcategory\npet,cat\n,dog\n", "line 3: 'dog' has no parent"),
        ("level1,level2\npet,cat\n,dog\n", "line 3: every level"),
        ("plant,\ncat,pet\ndog,pet\n", "'plant', may be a header"),
        ("cat\ncat,pet\ndog,pet\n", "line 1: 'cat' has no delimiter"),
        ("1,Garden\n2,Garden > Tools\n3,Garden\n", "line 2.*an edge or a path"),
        ("Shop\nGarden\nGarden > Tools\nGarden > Pots\n", "'Shop' may be a title"),
        ("Garden\n  Tools\n  Tea, Coffee\n", "may be a header"),
        ("cat: pet\ndog: pet\n", "no rows with the columns"),
        ("n0208407\nn02084071\nn02121620\n", "line 1: expected a WordNet id"),
        ("[Term]\nname: cat\n", "not a valid OBO file"),
        ("name,parent\npet,\ncat,1\n", "by number"),
        ('cat,pet\ndog,"pet\nfox,pet\n', "line 2: a quote"),
        ('cat,pet\ndog,"pet\nfox,pet"\n', "line 2: a quote"),
    ],
)
def test_ambiguous_hierarchy_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read_edges(text)


def test_json_string_is_one_class():
    Path("split.json").write_text('{"train": ["cat"], "val": "hen", "test": ["dog"], "train": ["fox"]}')
    assert read_class_split("split.json") == {"train": ["cat", "fox"], "val": ["hen"], "test": ["dog"]}
    Path("split.json").write_text('{"train": ["cat"], "val": {"hen": 1}, "test": ["dog"]}')
    with pytest.raises(ValueError, match="must hold"):
        read_class_split("split.json")


def test_descriptions_are_read_whole_or_refused():
    Path("a.csv").write_text('class,description\ncat,"small;\nfurry"\ndog,loyal\n')
    assert read_descriptions("a.csv") == {"cat": "small; furry", "dog": "loyal"}
    for text, message in {'cat,"small\ndog,loyal\n': "line 1: a quote", "cat,a\ncat,b\n": "more than one"}.items():
        Path("a.csv").write_text(text)
        with pytest.raises(ValueError, match=message):
            read_descriptions("a.csv")


def test_description_of_a_misspelt_class_is_an_error():
    vectors = write_vectors(Path("words.vec"))
    with pytest.raises(ValueError, match="'dogg' meant to be 'dog'"):
        KnowledgeGraph.from_names(["cat", "dog"], vectors, {"dogg": "fox"})
    encoders = Encoders(vectors=vectors, descriptions={"Dog": "fox", "hen": "jay"})
    with pytest.raises(ValueError, match="'hen', but no such"):
        encoders.knowledge(["cat", "dog"])
    expected = KnowledgeGraph.from_names(["cat", "fox"], vectors).embeddings
    assert encoders.knowledge(["cat", "dog"], others=["hen"]).embeddings.equal(expected)


def test_sign_at_the_end_of_a_word_is_part_of_it():
    names = ["A+", "A-", "A", "C++_code", "blue+whale", "T-shirt", "cat - big"]
    expected = [["A+"], ["A-"], ["A"], ["C++", "code"], ["blue", "whale"], ["T", "shirt"], ["cat", "big"]]
    assert list(map(split_words, names)) == expected
    assert len(set(map(normalize_name, names))) == len(names)


@given(st.lists(st.text("abc", min_size=1), min_size=1, max_size=3), st.sampled_from("_ -+"))
def test_separators_never_change_a_name(parts, separator):
    assert split_words(separator.join(parts)) == parts
    assert normalize_name(separator.join(parts).upper()) == "".join(parts)


def test_out_of_vocabulary_names_are_refused(data):
    assert len(KnowledgeGraph.from_names(["A+", "A-", "café"])) == 3
    with pytest.raises(ValueError, match=r"none of the characters of '猫'.*multilingual"):
        KnowledgeGraph.from_names(["猫", "dog"])


def test_wordnet_instance_has_its_class_as_parent(data):
    tree = Hierarchy.from_wordnet(["Eiffel Tower", "Taj Mahal", "tower.n.01"])
    assert [0, 2] in tree.edge_index.T.tolist()
    assert 1 in tree.edge_index[0]


@pytest.mark.parametrize(
    "text",
    [
        '{"pet": null, "cat": "pet", "dog": "pet"}',
        '[{"id": 1, "name": "pet"}, {"id": 2, "name": "cat", "parent_id": 1.0}, {"parent_id":1,"id":3,"name":"dog"}]',
        '{"child": {"0": "cat", "1": "dog", "2": "pet"}, "parent": {"0": "pet", "1": "pet", "2": NaN}}',
    ],
)
def test_json_as_data_frames_export_it(text):
    assert read_edges(text, "tree.json") == EDGES


def test_separators_inside_names_are_kept():
    assert read_edges("AC/DC, band\nA/B, band\n") == {("AC/DC", "band"), ("A/B", "band")}
    assert read_edges("Cars\nCars > 1,000 cc\nBikes\nBoats\n") == {("1,000 cc", "Cars")}
    assert read_edges("child,parent\nage > 60,age\nage > 80,age > 60\n") == {
        ("age > 60", "age"),
        ("age > 80", "age > 60"),
    }


def test_table_of_ids_only():
    assert read_edges("id,parent_id\n1,0\n2,1.0\n3,1.0\n") == {("2", "1"), ("3", "1")}
    assert read_edges("id,parent_id,parent_name\n1,,\n2,1E+00,pet\n") == {("2", "1")}
    assert read_edges("child,parent\n1,0\n2,0\n") == {("1", "0"), ("2", "0")}


@pytest.mark.parametrize(
    "text",
    [
        (CASES / "duplicate-labels.csv").read_text(),
        "id,name,parent\n1,Boots,\n2,Coats,\n3,Kids,1.0\n4,Kids,2.0\n5,Wellingtons,3.0\n6,Parkas,4.0\n",
        "Boots > Kids > Wellingtons\nCoats > Kids > Parkas\n",
        "category,subcategory,sub-subcategory\nBoots,Kids,Wellingtons\nCoats,Kids,Parkas\n",
    ],
)
def test_ids_and_paths_distinguish_classes_of_one_name(text):
    assert read_edges(text) == {
        ("Kids (Boots)", "Boots"),
        ("Kids (Coats)", "Coats"),
        ("Wellingtons", "Kids (Boots)"),
        ("Parkas", "Kids (Coats)"),
    }
    with pytest.raises(ValueError, match=r"It has 'Kids \(Boots\)', 'Kids \(Coats\)'"):
        Hierarchy.from_file("tree.csv").index(["Kids"])


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "c, d"]), st.integers(0, 20)), min_size=1, max_size=12))
def test_id_table_keeps_its_structure_whatever_the_names_are(nodes):
    parents = [number % (index + 1) for index, (_, number) in enumerate(nodes)]
    rows = [f'{index + 1},"{name}",{parents[index]}' for index, (name, _) in enumerate(nodes)]
    read_edges("\n".join(["id,name,parent_id", "0,a,", *rows]))
    assert Hierarchy.from_file("tree.csv").edge_index.tolist() == [list(range(1, len(nodes) + 1)), parents]


@pytest.mark.parametrize("template", ["{}", '"{}"', '"{}",,'])
def test_paths_keep_their_commas(template):
    lines = (CASES / "category-paths.txt").read_text().splitlines()
    drinks = "Tea, Coffee & Cocoa"
    expected = {("Tools", "Garden"), ("Rakes", "Tools"), ("Beans", drinks), ("Leaves", drinks)}
    assert read_edges("\n".join(map(template.format, lines))) == expected


def test_obo_gives_the_is_a_relations_of_current_terms():
    extra_terms = "[Term]\nid: EX:5\nname: old\nis_obsolete: true\n[Typedef]\nid: part_of\n"
    text = (CASES / "anatomy.obo").read_text() + "relationship: part_of OTHER:1\n" + extra_terms
    lobe = "lobe of lung"
    expected = {(lobe, "organ part"), (f"{lobe}, left", lobe), (f"{lobe}, right", lobe)}
    assert read_edges(text, "anatomy.obo") == expected
    assert len(Hierarchy.from_file("anatomy.obo")) == 4


def test_signs_distinguish_classes():
    hierarchy = Hierarchy.from_file(CASES / "signed-labels.csv")
    assert (len(hierarchy), hierarchy.edge_index.size(1)) == (5, 4)
    assert hierarchy.index(name.lower().replace(" ", "_") for name in hierarchy.names).tolist() == [0, 1, 2, 3, 4]
    assert "CD4-CD8+ thymocyte" not in Hierarchy.from_edges([("CD4+CD8+ thymocyte", "thymocyte")])
    names = ["CD4+ T", "CD4- T", "CD4 T", "-1", "1", "1.5", "15", "c1_11", "c11_1", "+", "-"]
    assert len(set(map(normalize_name, names))) == len(names)
    assert len({" ".join(split_words(name)) for name in hierarchy.names}) == 5
