"""The command line on ordinary tables: labels as they are stored, an encoder, and streamed predictions."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import neurosym as ns
from neurosym import FormatError
from neurosym.cli import main
from neurosym.files import read_text
from neurosym.formats import blocks, numerals
from neurosym.formats.tables import Table
from neurosym.training import predict
from neurosym.training.checkpoint import load_module
from neurosym.training.features import encode
from neurosym.training.parsing import resolve
from neurosym.training.registry import task_named

NOTES = ["my old one purrs", "my old one swims", "my old one blooms", "my old one wilts"]
LEVELS = {"kingdom": ["animal", "animal", "plant", "plant"], "kind": ["cat", "other", "other", ""]}
QUICK = ["--trainer.epochs=12", "--model.hidden=[16,16]", "--trainer.lr=0.03", "--model.dropout=0.1"]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Learns four rows of labels from their notes. Returns the exact match on held-out rows."""
    monkeypatch.chdir(tmp_path)

    def train(labels, *settings):
        rows = pd.concat([pd.DataFrame({"note": NOTES, **labels})] * 25, ignore_index=True)
        rows.assign(note=rows.note + " " + (rows.index % 7).astype(str)).to_csv("train.csv", index=False)
        assert main(["run", "custom", "--data.train=train.csv", "--out=out", *QUICK, *settings]) == 0
        return json.loads(Path("out/metrics.json").read_text())["test"]["exact_match"]

    return train


def predicted(text):
    Path("new.csv").write_text(text)
    assert main(["predict", "out", "new.csv", "-o", "labels.csv"]) == 0
    return pd.read_csv("labels.csv", dtype=str, keep_default_na=False)


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (LEVELS, ""),
        (LEVELS, "--method=independent"),
        ({"a": ["01", "01", "02", "02"], "b": ["1.10", "1.1", "NA", "1.1"]}, "--method=semantic_loss"),
        ({"path": ["animal > cat", "animal > other", "plant > other", "plant"]}, ""),
        ({"tags": ["a/x|b", "a/y", "b", ""]}, ""),
        ({"tags": ["['a', 'b']", "['b', 'c']", "['c']", "[]"]}, ""),
        ({"label": ["cat", "dog", "pet", "hunter"]}, "--data.taxonomy=links.csv"),
        ({"tags": ["cat, dog", "dog", "pet", "hunter"]}, "--data.taxonomy=links.csv"),
        ({"a": ["1", "1", "0", "0"], "b": ["1", "0", "1", "0"]}, ""),
    ],
)
def test_labels_come_back_as_they_were_written(labels, settings, train, write):
    write("links.csv", "child,parent\ncat,pet\ncat,hunter\ndog,pet\n")
    assert train(labels, f"--data.labels=[{','.join(labels)}]", *settings.split()) == 1
    written = predicted(pd.DataFrame({"id": list("wxyz"), "note": NOTES}).to_csv(index=False))
    assert list(written) == ["id", *labels, *(f"p({name})" for name in labels)]
    assert written[["id", *labels]].to_dict("list") == {"id": list("wxyz"), **labels}


def test_numbers_come_back_as_numbers(train):
    train({"a": [-1, -1, 2, 2], "b": [1, 2, 1, None]}, "--data.labels=[a,b]")
    written = ns.predict("out", pd.DataFrame({"note": NOTES}))
    np.testing.assert_equal(written[["a", "b"]].to_numpy(float), [[-1, 1], [-1, 2], [2, 1], [2, np.nan]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("--data.labels=[a] --data.test=other.csv", "other.csv: none of its labels, such as .*'1.'"),
        ("--data.rules=slip.txt", "'a > b' and 'a > B' differ only in case"),
        ("--data.labels=[a] --data.exclusive=true", "data.exclusive goes with data.rules"),
    ],
)
def test_labels_that_are_likely_slips(settings, message, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.csv", "x,a,b,B\n1,1,0,0\n"), write("other.csv", "x,a,b,B\n1,1.,0,0\n")
    write("slip.txt", "a\na > b\na > B\n")
    with pytest.raises(ValueError, match=message):
        task_named("custom").load(resolve("custom", ["--data.train=a.csv", *settings.split()]))


@pytest.mark.parametrize("key", ["labels", "inputs", "ignore"])
@pytest.mark.parametrize(
    ("text", "names"),
    [
        *((name, [name]) for name in ["species", "body mass", "a=b", "größe", "2020-01-01"]),
        *((name, [name]) for name in ["2020", "010", "1.10", "1e3", "1_0", "-1", "no"]),
        ("[a, 010, 1.10, no]", ["a", "010", "1.10", "no"]),
        ('["city, state"]', ["city, state"]),
        ("[]", []),
    ],
)
def test_columns_are_named_as_written(key, text, names, write):
    config = resolve("custom", [f"--data.{key}={text}"])
    assert getattr(config.data, key) == names
    assert resolve("custom", [f"--data.{key}", text]) == config
    stored = config.to_yaml(task_named("custom").sections)
    for file in (f"task: custom\ndata:\n  {key}: {text}", f"task: custom\ndata.{key}: {text}", stored):
        assert resolve(str(write("a.yaml", file))) == config


@pytest.mark.parametrize("name", ["@home", "cost: net", "item #", "[kg] weight", "null", "'a'"])
def test_a_name_on_the_command_line_is_not_yaml(name, write):
    config = resolve("custom", [f"--data.labels={name}", "--data.labels+=more"])
    assert config.data.labels == [name, "more"]
    assert resolve(str(write("a.yaml", config.to_yaml(task_named("custom").sections)))) == config


def test_the_kinds_of_columns_that_look_like_numbers(write):
    text, kinds = "{010: category, 1.10: number}", {"010": "category", "1.10": "number"}
    assert resolve("custom", [f"--data.kinds={text}"]).data.kinds == kinds
    assert resolve(str(write("a.yaml", f"task: custom\ndata:\n  kinds: {text}"))).data.kinds == kinds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b", r'several columns or one. Write \["a", "b"\] or \["a,b"\]'),
        ("", "needs a"),
        ("[null]", "data.labels"),
        ("[[a]]", "data.labels"),
    ],
)
def test_doubtful_names_are_refused(text, message, write):
    with pytest.raises(ValueError, match=message):
        resolve("custom", [f"--data.labels={text}"])
    with pytest.raises(ValueError, match=message):
        resolve(str(write("a.yaml", f"task: custom\ndata:\n  labels: {text}")))


def test_one_label_column_needs_no_brackets(train):
    columns = {"1.10": list("aabb"), "1.1": list("xyxy"), "010": list("ccdd")}
    assert train(columns, "--data.labels=1.10", "--data.ignore=010") == 1
    written = predicted(pd.DataFrame({"note": NOTES, "1.1": columns["1.1"]}).to_csv(index=False))
    assert list(written) == ["1.10", "p(1.10)"] and written["1.10"].tolist() == columns["1.10"]


def test_a_levels_probability_is_that_of_the_path_down_to_it(train):
    train(LEVELS, "--data.labels=[kingdom,kind]", "--trainer.epochs=1")
    new, module = pd.DataFrame({"note": NOTES}), load_module("out/model.ckpt")
    x = encode(Table(new), module.layout.schema)
    states, marginals = module.predict(x)
    written = ns.predict("out", new)
    expected = marginals.gather(1, states.long() + torch.tensor([0, 2]))
    np.testing.assert_allclose(written[["p(kingdom)", "p(kind)"]], expected, rtol=1e-5)
    torch.testing.assert_close(module.predict(x[:])[1], marginals)  # as one dense tensor


def test_rules_speak_of_columns_that_they_do_not_declare(train, write):
    columns = {
        "kind": ["shoe", "shoe", "hat", 'a "cap"'],
        "size": ["S", "M", "XL", "S"],
        "price": [5, 6, 200, 7],
    }
    rules = write("a.rules", "kind = shoe -> size != XL\nprice > 100 -> kind = hat")
    settings = [f"--data.rules={rules}", "--data.inputs=[price]", "--data.labels=[colour]"]
    assert train(columns | {"colour": ["red", "blue"] * 2}, *settings) == 1
    written = predicted(f"note,price\n{NOTES[1]},6\n{NOTES[0]},101\n")
    assert written.iloc[0, :3].tolist() == ["shoe", "M", "blue"] and written["p(kind=hat)"][1] == "1.0"


def test_an_encoder_is_kept_in_the_checkpoint(train, tmp_path):
    transformers = pytest.importorskip("transformers")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(NOTES).split()))]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(pieces), **sizes)).eval()
    tokenizer = transformers.BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)})
    model.save_pretrained("bert"), tokenizer.save_pretrained("bert")
    assert train(LEVELS, "--data.labels=[kingdom,kind]", "--data.encoder=bert") == 1
    estimator = ns.HierarchicalClassifier(encoder="bert", lr=0.02).fit(NOTES, ["cat", "eel", "rose", "fern"])
    shutil.rmtree("bert")
    assert estimator.predict(NOTES[3:]).tolist() == ["fern"]
    assert predicted("note\n" + "".join(f"{note} 0\n" for note in NOTES)).kind.tolist() == LEVELS["kind"]
    module = load_module("out/model.ckpt")
    x = encode(Table(pd.DataFrame({"note": [NOTES[0], None]})), module.layout.schema, encoder=module.encoder)
    expected = model(**tokenizer(NOTES[0], return_tensors="pt")).last_hidden_state[0, 1:-1].mean(0)
    torch.testing.assert_close(x.dense[0].float(), expected)
    assert x.dense[1].isnan().all()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(predict, "_ROWS_AT_ONCE", (3, 3))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 64)


def test_predictions_stream(train, request, capsys):
    train(LEVELS | {"coat": list("aabb")}, "--data.labels=[kingdom,kind]")
    new = pd.DataFrame({"note": NOTES * 3, "coat": list("aabbab") + ["new"] * 6}, pd.RangeIndex(50, 74, 2))
    (
        new.to_csv("a.csv"),
        new.to_parquet("a.parquet", row_group_size=5),
        new.reset_index(drop=True).to_feather("a.ft"),
    )
    sources = [new, "a.csv", "a.parquet", "a.ft"]
    whole = [ns.predict("out", source) for source in sources]
    request.getfixturevalue("small_pieces")
    for source, expected in zip(sources, whole, strict=True):
        pd.testing.assert_frame_equal(ns.predict("out", source), expected, atol=1e-5)
    assert predicted(new.to_csv())["index"].tolist() == [str(number) for number in new.index]
    before = Path("labels.csv").read_bytes()
    Path("a.csv").write_text(new.to_csv() + "1,too,many,cells\n")
    assert main(["predict", "out", "a.csv", "-o", "labels.csv"]) == 1
    assert "a.csv, line 14: 4 cells" in capsys.readouterr().err
    assert Path("labels.csv").read_bytes() == before and not list(Path().glob(".*"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_blocks_give_the_text_of_the_whole_file(encoding, pack, write, small_pieces):
    for start in range(120, 130):
        path = write("a", pack(("a" * start + '\r\n"é\r€",b\r\n' * 20 + "end").encode(encoding)))
        found = list(blocks.text_blocks(path))
        assert "".join(found) == read_text(path) and all(block.endswith("\n") for block in found[:-1])


def test_the_pieces_of_a_file_are_read_one_way(write):
    def read(how, *cells, **options):
        path = write("a.csv", "\n".join(["x;y", *(f"{cell};a" for cell in cells)]))
        return [how(piece, "x", **options).item() for piece in Table.pieces(path, ["x"], 1)]

    assert read(Table.numbers, "0,5", "7", "1.234") == [0.5, 7, 1234]
    first, second = read(Table.dates, "02/13/2024", "02/01/2024", day_first=True)
    assert first - second == 12 * 86_400
    with pytest.raises(FormatError, match="line 3: from here on, the order of day and month"):
        read(Table.dates, "02/01/2024", "02/13/2024", day_first=True)
    with pytest.raises(FormatError, match="line 3: from here on, the decimal mark"):
        read(Table.numbers, "0,5", "0.5")


def test_plain_numbers_agree_with_the_general_reader():
    texts = [
        "",
        "NA",
        "-",
        "0",
        "007",
        "-3",
        "+3",
        "1.5",
        "1.234",
        "0.234",
        "1e5",
        "2.5E-03",
        "1.234e2",
        "1,5",
        "x",
    ]
    rng, taken = np.random.default_rng(0), 0
    for _ in range(300):
        cells = rng.choice(texts, 3).tolist()
        if plain := numerals.plain_numbers(pd.Series(cells, dtype=object)):
            general, taken = numerals.Numerals(cells), taken + 1
            np.testing.assert_equal(plain.values, general.values(None))
            assert list(general.marks) == ["."] * plain.has_point
    assert taken > 50
