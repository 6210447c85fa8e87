import gzip
import json
import random
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import neurosym as ns
from neurosym.cli import main
from neurosym.errors import FormatError
from neurosym.formats.conll import read_conll, read_untagged
from neurosym.training.checkpoint import Checkpoint
from neurosym.training.predict import predict
from neurosym.training.words.corpus import read_tagged, scheme_of
from neurosym.training.words.pretrained import PretrainedEncoder
from neurosym.training.words.scores import span_scores

PLAIN = "Ada\tB-PER\nKing\tI-PER\n#\tO\n\n#\tO\nRome\tB-LOC\n"
READ = [(("Ada", "King", "#"), ("B-PER", "I-PER", "O")), (("#", "Rome"), ("O", "B-LOC"))]
PHRASES = ["ada/B-PER king/I-PER", "bob/B-PER", "rome/B-LOC", "new/B-LOC york/I-LOC", "sees/O", "in/O a/O"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ada", "king", "bob", "rome", "new", "york", "see"]
PIECES += ["##s", "in", "a"]
QUICK = ["--trainer.epochs=8", "--trainer.batch_size=16", "--trainer.lr=0.1", "--model.hidden=8"]
NO_PIECES = "\u200b"


def corpus(sentences, seed):
    chooser = random.Random(seed)
    lines = [" ".join(chooser.choices(PHRASES, k=3)) for _ in range(sentences)]
    return "\n\n".join(line.replace(" ", "\n").replace("/", "\t") for line in lines)


@pytest.fixture
def run(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    write("train.conll", corpus(60, 0))
    write("test.conll", corpus(20, 1))

    def run(*words, out="out"):
        files = ["--data.train=train.conll", "--data.test=test.conll"]
        assert main(["run", "tagging", *files, *QUICK, *words, "--out", out]) == 0
        return json.loads(Path(out, "metrics.json").read_text())

    return run


@pytest.fixture
def bert(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(PIECES), max_position_embeddings=14, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        gzip.compress(PLAIN.encode()),
        PLAIN.encode("utf-16"),
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\t", "   "),
        PLAIN.replace("\n", "\t\n"),
        PLAIN.replace("\n\n", "\n \t\n\n"),
        "-DOCSTART- -X- -X- O\n\n" + PLAIN.replace("\t", " NN I-NP "),
        "# sent_id = 1\n1\tAda\tB-PER\n2\tKing\tI-PER\n3\t#\tO\n\n# text = # Rome\n1\t#\tO\n2\tRome\tB-LOC",
    ],
    ids=["plain", "gzip", "utf-16", "crlf", "spaces", "trailing", "blank", "conll-2003", "numbered"],
)
def test_conll_as_people_save_it(content, write):
    path = write("a.txt", content)
    assert [sentence[:2] for sentence in read_conll(path)] == READ
    untagged = read_untagged(path, known_tags=["O", "B-PER", "I-PER", "B-LOC"])
    assert [sentence.words for sentence in untagged] == [words for words, _ in READ]


def test_columns_can_be_chosen_and_words_may_hold_spaces(write):
    assert read_conll(write("a", "B-LOC\tNew York\n"), tag_column=0)[0][:2] == (("New York",), ("B-LOC",))
    assert read_conll(write("a", "10\xa0000 ten O\n"))[0].words == ("10\xa0000",)
    assert read_conll(write("a", "10 ten O\n"), word_column=0)[0].words == ("10",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tO\n\nb\n", "line 3: 1 columns, but line 1 has 2"),
        ("a,O\nb,O\n", "line 1: expected a word and its tag"),
        ("a\tO\n\tO\n", "line 2: there is nothing in column 0"),
        ("word\ttag\na\tO\n", "line 1: 'tag' is not O or a tag"),
        ("-DOCSTART- O\n\n", "there are no sentences"),
    ],
)
def test_a_file_that_is_not_understood_is_refused(content, message, write):
    with pytest.raises(FormatError, match=rf"a\.conll.*{message}"):
        read_tagged(write("a.conll", content), None, None)


def test_new_text_in_doubt_needs_a_format(write):
    path = write("a.txt", "Ada\nKing\n\nRome\n")
    with pytest.raises(FormatError, match="--format"):
        read_untagged(path)
    assert [len(sentence.words) for sentence in read_untagged(path, "conll")] == [2, 1]
    assert [sentence.lines for sentence in read_untagged(path, "text")] == [(1,), (2,), (4,)]


@pytest.mark.parametrize(
    ("tags", "name", "message"),
    [
        ("B-X I-X  B-X  O I-X", None, r"1 sentences break the rules of IOB2:\n.*a, line 7: I-X cannot come"),
        ("I-X B-X  I-X  O B-X", None, r"IOB1:\n.*a, line 7: B-X cannot come after O"),
        ("I-X B-X", "BIO", "a, line 1: I-X cannot come first"),
        ("S-X B-X E-X  O B-X I-X", None, "a, line 7: it cannot end after I-X"),
        ("B-X", "XYZ", "unknown scheme"),
    ],
)
def test_tags_that_break_the_scheme_are_named_by_line(tags, name, message, write):
    path = write("a", "\n".join(tag and f"word {tag}" for tag in tags.split(" ")))
    with pytest.raises(ValueError, match=message):
        scheme_of({str(path): read_conll(path)}, name)


def test_span_scores():
    true = [["B-X", "I-X", "O", "B-Y"], ["B-X", "B-X"]]
    predicted = [["B-X", "O", "O", "B-X"], ["I-X", "I-X"]]
    scheme = ns.tagging(["O", "B-X", "I-X"])
    assert span_scores(scheme, true, predicted)["f1"] == 0
    predicted = [["B-X", "I-X", "O", "O"], ["I-X", "O"]]
    expected = {"precision": 1, "recall": 0.5, "f1": 2 / 3, "consistent": 0.5}
    assert span_scores(scheme, true, predicted) == expected


def test_wnut(data):
    path = data / "tagging" / "wnut17train.conll.gz"
    sentences = read_conll(path)
    assert (len(sentences), sum(len(sentence.words) for sentence in sentences)) == (3394, 62730)
    scheme = scheme_of({str(path): sentences}, None)
    assert len(scheme.labels) == 13 and scheme.equivalent(ns.tagging(scheme.labels, "IOB2"))


def test_each_word_has_the_mean_of_its_pieces(bert):
    encoder = PretrainedEncoder.named(str(bert))

    def states(pieces):
        numbers = [PIECES.index(piece) for piece in ["[CLS]", *pieces, "[SEP]"]]
        layers = encoder.model(torch.tensor([numbers]), output_hidden_states=True).hidden_states
        return torch.cat(layers, -1)[0, 1:-1]

    long = ["ada", "king", "in", "a", "rome"] * 3
    short, windowed, huge = encoder([["Ada", "sees", NO_PIECES, "rome"], long, ["a", "see" + "s" * 40]])
    each = states(["ada", "see", "##s", "[UNK]", "rome"])
    torch.testing.assert_close(short, torch.stack([each[0], each[1:3].mean(0), each[3], each[4]]))
    first, last = states(long[:10]), states(long[5:])
    torch.testing.assert_close(windowed, torch.cat([first[:5], (first[5:] + last[:5]) / 2, last[5:]]))
    assert huge.shape == (2, 64) and huge.isfinite().all()


def test_the_built_in_encoder_learns_repeats_and_predicts(run, write):
    first = run()
    assert first["test"] == {"precision": 1, "recall": 1, "f1": 1, "consistent": 1}
    assert main(["run", "out/config.yaml", "--out", "again"]) == 0
    assert json.loads(Path("again/metrics.json").read_text())["history"] == first["history"]
    assert main(["run", "out/config.yaml", "--seed=1", "--out", "again"]) == 1

    write("new.txt", "bob sees new york\n\nNA null\nbob sees new york\n")
    assert main(["predict", "out", "new.txt", "-o", "tags.csv"]) == 0
    table = pd.read_csv("tags.csv", keep_default_na=False)
    assert list(table["word"]) == Path("new.txt").read_text().split()
    assert list(table["line"]) == [1] * 4 + [3] * 2 + [4] * 4
    assert list(table["tag"][-4:]) == ["B-PER", "O", "B-LOC", "I-LOC"]
    assert table["probability"][:4].between(0.5, 1).all()
    assert main(["predict", "out", "test.conll", "-o", "tags.conll"]) == 0
    assert read_conll("tags.conll") == read_conll("test.conll")


@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_pretrained_encoder(fine_tune, run, bert, write, monkeypatch):
    seen, forward = [], PretrainedEncoder.forward
    monkeypatch.setattr(PretrainedEncoder, "forward", lambda self, x: seen.extend(x) or forward(self, x))
    before = PretrainedEncoder.named(str(bert)).state_dict()
    scores = run(f"--model.encoder={bert}", f"--model.fine_tune={fine_tune}", "--trainer.test=false")
    assert scores["valid"]["f1"] > 0.9 and scores["valid"]["consistent"] == 1
    assert (len(seen) == len(set(seen))) != fine_tune
    after = Checkpoint.read("out/model.ckpt").tensors["state_dict"]
    assert all(torch.equal(after[f"encoder.{name}"], value) for name, value in before.items()) != fine_tune

    bert.rename("moved")  # The checkpoint is enough.
    words = ["bob", NO_PIECES, "[SEP]", *["sees", "rome"] * 20]
    table = predict("out", write("new.txt", " ".join(words)))
    assert list(table["word"]) == words and list(table["tag"][-2:]) == ["O", "B-LOC"]


def test_code_that_comes_with_a_model_is_not_run(bert, tmp_path):
    stored = PretrainedEncoder.named(str(bert)).to_json()
    stored["settings"] |= {"auto_map": {"AutoModel": "own.Model"}, "attn_implementation": "own/kernel"}
    assert type(PretrainedEncoder.from_json(stored).model).__name__ == "BertModel"

    (bert / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (bert / "config.json").write_text(json.dumps(own))
    with pytest.raises(ValueError, match="did not load"):
        PretrainedEncoder.named(str(bert))
    assert not (tmp_path / "ran").exists()


def test_a_model_without_its_tokenizer_is_refused(bert):
    for path in [*bert.glob("tokenizer*"), *bert.glob("vocab*")]:
        path.unlink()
    with pytest.raises(ValueError, match="tokenizer"):
        PretrainedEncoder.named(str(bert))


def test_the_missing_extra_is_named(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["run", "tagging", "--data.train=train.conll", "--model.encoder=bert", "--out=out"]) == 1
    assert "pip install 'transformers" in capsys.readouterr().err
    assert not Path("out").exists()
