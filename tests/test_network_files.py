"""The formats of networks: as their specifications have them, and as other programs write them."""

import gzip

import numpy as np
import pytest
from pytest import approx

import neurosym as ns
from neurosym import pc

WET = [[[1, 0, 0], [0.1, 0.6, 0.3]], [[0.2, 0.5, 0.3], [0, 0.1, 0.9]]]  # by sprinkler and rain
HUGIN = r"""% Rain and a sprinkler
net { node_size = (80 40); HR_Desc = "a \"lawn\"; 100% {wet}"; }
node rain { label = "Did it rain?"; position = (1 2); states = ("no" "yes"); }
discrete node wet { states = ("dry" "a bit damp" "soaked"); }
node sprinkler{states=(off on);}
potential (rain |) { data = (8 2); }
potential (sprinkler | rain) { data = (0.6 0.4 9.9e-1 .01); experience = (5 5); }
potential ( wet | sprinkler rain )
{
    data = ((( 1 0 0 )  % sprinkler=off rain=no
             ( 0.1 0.6 0.3 ))
            (( 0.2 0.5 0.3 ) ( 0 0.1 0.9 )));
}
"""
HUGIN_CLASS = HUGIN.replace("net {", "class lawn { inputs = ();").replace('{wet}"; }', '";') + "} % lawn"
XMLBIF = """
<?xml version="1.0" encoding="US-ASCII"?>
<!DOCTYPE BIF [ <!ELEMENT BIF (NETWORK)*> <!ATTLIST VARIABLE TYPE (nature|decision|utility) "nature"> ]>
<BIF VERSION="0.3"><NETWORK><NAME>lawn &amp; rain</NAME>
<DEFINITION><FOR>rain</FOR><TABLE>0.8 0.2</TABLE></DEFINITION>
<VARIABLE TYPE="nature"><NAME>rain</NAME><OUTCOME>no</OUTCOME><OUTCOME>yes</OUTCOME></VARIABLE>
<VARIABLE><NAME> wet </NAME><PROPERTY>position = (1, 2)</PROPERTY>
  <OUTCOME>dry</OUTCOME><OUTCOME>a bit&#32;damp</OUTCOME><OUTCOME>soaked</OUTCOME></VARIABLE>
<variable><name>sprinkler</name><outcome>off</outcome><outcome>on</outcome></variable>
<DEFINITION><GIVEN>rain</GIVEN><FOR>sprinkler</FOR><TABLE>.6 .4 <!-- yes --> .99 .01</TABLE></DEFINITION>
<DEFINITION><FOR>wet</FOR><GIVEN>sprinkler</GIVEN><GIVEN>rain</GIVEN>
  <TABLE>1 0 0 0.1 0.6 0.3 0.2 0.5 0.3 0 0.1 0.9</TABLE></DEFINITION>
</NETWORK></BIF>
"""
MARKOV = "c three variables\nMARKOV\n4\n2 2 3 2\n3\n2 1 0\n2 1 2\n0\n\n4 1 2 3 4\n6\n0 1 2\n3 4 5\n1 10\n"


@pytest.mark.parametrize("text", [HUGIN, HUGIN_CLASS, XMLBIF], ids=["net", "class", "xml"])
def test_a_network_by_hand_under_any_name_and_encoding(text, write):
    windows = text.replace("\n", "\r\n")
    for content in (
        text,
        windows.encode("utf-8-sig"),
        windows.encode("utf-16"),
        gzip.compress(text.encode()),
    ):
        network = pc.read_network(write("a.uai", content))
        assert network.is_bayesian and network.names == ["rain", "wet", "sprinkler"]
        assert network.states["wet"] == ["dry", "a bit damp", "soaked"]
        assert network.factors[1].names == ("sprinkler", "rain", "wet")
        for factor, table in zip(network.factors, ([0.8, 0.2], WET, [[0.6, 0.4], [0.99, 0.01]]), strict=True):
            np.testing.assert_allclose(factor.table, table)


@pytest.mark.parametrize(
    ("attributes", "states"),
    [
        ('states = ("" "");', ["0", "1"]),
        ('subtype = boolean; states = ("" "");', ["false", "true"]),
        ("subtype = number; state_values = (2 4.5);", ["2", "4.5"]),
        (
            'subtype = interval; states = ("" ""); state_values = (0 10 infinity);',
            ["0 - 10", "10 - infinity"],
        ),
    ],
)
def test_hugin_states_without_labels(attributes, states, write):
    text = f"net {{}} node a {{ {attributes} }} potential (a) {{ data = (1 1); }}"
    assert pc.read_network(write("a.net", text)).states == {"a": states}


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (HUGIN, "discrete node wet", "continuous node wet", "line 4: wet is of the kind 'continuous'"),
        (HUGIN, "discrete node wet", "discrete decision wet", "line 4: wet is of the kind 'decision'"),
        (HUGIN, "node sprinkler", "utility sprinkler", "line 5: sprinkler is of the kind 'utility'"),
        (HUGIN_CLASS, "node sprinkler", "instance s : pump ()", "line 5: s is of the kind 'instance'"),
        (HUGIN_CLASS, "% lawn", "class pump {}", "line 14: pump is a second class"),
        (HUGIN, "(sprinkler | rain)", "(sprinkler wet | rain)", "line 7: a potential needs one node"),
        (HUGIN, "(sprinkler | rain)", "(sprinkler | Rain)", "line 7: unknown name 'Rain'"),
        (HUGIN, "data = (8 2)", "model_data = (Binomial (1, 0.2))", "line 6: .*rain is an expression"),
        (HUGIN, "(8 2)", "(8 2 1)", "line 6: the table of rain needs 2 entries"),
        (HUGIN, "(8 2)", "(0 0)", "line 6: .*adds up to 1"),
        (HUGIN, "(8 2)", "(8 -2)", "line 6: .*negative"),
        (HUGIN, "(8 2)", "(0,8 0,2)", "line 6: the table of rain needs 2 entries"),
        (HUGIN, "(off on);", "(off on)", "line 6: states must .* end in a semicolon"),
        (HUGIN, "(off on)", "(on on)", "line 5: sprinkler: the state 'on' is listed twice"),
        (HUGIN, ")));\n}", "", "line 10: the file ends too early"),
        (XMLBIF, '"nature"><NAME>', '"decision"><NAME>', "line 6: rain is of the kind 'decision'"),
        (XMLBIF, "<!ELEMENT", '<!ENTITY a "aaaa"> <!ELEMENT', "line 3: the entity 'a' is not expanded"),
        (XMLBIF, "<!ELEMENT", '<!ENTITY % a SYSTEM "a.dtd"> <!ELEMENT', "line 3: the entity 'a'"),
        (XMLBIF.replace("BIF [", 'BIF SYSTEM "a.dtd" ['), "&amp;", "&a;", "line 4: the entity 'a'"),
        (XMLBIF, "&amp;", "&", "line 4: not XML"),
        (XMLBIF, "</NETWORK>", "</NETWORK><NETWORK/>", "line 4: <BIF> needs one <NETWORK>, but has 2"),
        (XMLBIF, "outcome>", "value>", "line 9: XMLBIF 0.3 has no <VALUE> in <VARIABLE>"),
        (XMLBIF, "0.8 0.2", "0,8 0,2", "line 5: expected a number, found '0,8'"),
        (XMLBIF, "<FOR>sprinkler", "<FOR>wet", "line 10: the table of wet needs 6 entries"),
        ("<smile/>", "", "", "line 1: this XML starts with <SMILE>"),
        ("variable a { type continuous; }", "", "", "line 1: a is of the kind 'continuous'"),
        (MARKOV, "2 1 2\n", "2 1 4\n", "line 7: variables are numbered from 0 to 3, got 4"),
        (MARKOV, "2 1 2\n", "2 1 1\n", "line 13: .*distinct variables"),
        (MARKOV, "3 4 5", "3 nan 5", "line 13: .*finite"),
        (MARKOV, "1 10\n", "", "line 13: the file ends too early"),
        (MARKOV, "MARKOV\n4", "MARKOV\n4 # nbr Nodes", "line 3: .*pyAgrum"),
        (MARKOV, "2 2 3 2", "2 2 3 99999999999", "line 4: .*states in all"),
        ("\nrain,wet\n1,0\n", "", "", "line 2: 'rain,wet' starts none of BIF, XMLBIF"),
        ("% nothing\n", "", "", "the file is empty"),
    ],
    ids=lambda value: value[:12],
)
def test_what_cannot_be_read_is_refused_at_its_line(text, old, new, message, write):
    assert old in text
    with pytest.raises(ns.FormatError, match=message):
        pc.read_network(write("a.txt", text.replace(old, new)))


def test_a_markov_network_with_a_constant_and_a_free_variable(write):
    network = pc.read_network(write("a.net", MARKOV))
    assert [factor.names for factor in network.factors] == [("1", "0"), ("1", "2"), ()]
    assert network.log_partition().exp().item() == approx((3 * 3 + 7 * 12) * 10 * 2)
    evidence = network.read_evidence(write("a.evid", "2 1 0 2 1"))
    assert network.log_partition(evidence).exp().item() == approx(3 * 1 * 10 * 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 1 0 2 1\n", {"1": 0, "2": 1}),
        ("2\n0\t1\n3\t1\n", {"0": 1, "3": 1}),
        ("1\n2 1 0 2 1\n", {"1": 0, "2": 1}),
        ("1 1 2 2", {"2": 2}),
        ("2\n1 2 2\n2 0 1 1 1\n", [{"2": 2}, {"0": 1, "1": 1}]),
        ("2\n0\n1 3 1\n", [{}, {"3": 1}]),
        ("0\n", {}),
        ("1\n0\n", {}),
        ("1\n4 0", "line 2: variables are numbered from 0 to 3, got 4"),
        ("1 1 2", "line 1: variable 1 has the states 0 to 1, got 2"),
        ("2 1 0 1 1", "line 1: variable 1 is observed in two states"),
        ("1\n1 1 0\n1 2 0", "line 3: '1' follows the last observation"),
        ("3\n0 1\n3 1\n", "the file ends too early"),
        ("1 rain 1", "line 1: expected a whole number, found 'rain'"),
        ("", "ends too early"),
    ],
)
def test_evidence_with_and_without_a_count_of_samples(text, expected, write):
    network, path = pc.read_network(write("a.uai", MARKOV)), write("a.uai.evid", text)
    if isinstance(expected, str):
        with pytest.raises(ns.FormatError, match=expected):
            network.read_evidence(path)
    else:
        assert network.read_evidence(path) == expected


@pytest.fixture
def lawn():
    pytest.importorskip("pgmpy")
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    states = {"rain": ["no", "yes"], "sprinkler": ["off", "on"], "wet": ["dry", "damp", "soaked"]}
    model = DiscreteBayesianNetwork([("rain", "sprinkler"), ("rain", "wet"), ("sprinkler", "wet")])
    model.add_cpds(
        TabularCPD("rain", 2, [[0.8], [0.2]], state_names=states),
        TabularCPD("sprinkler", 2, [[0.6, 0.99], [0.4, 0.01]], ["rain"], [2], states),
        TabularCPD("wet", 3, np.reshape(WET, (4, 3)).T, ["sprinkler", "rain"], [2, 2], states),
    )
    return model


def test_pgmpy_models_and_the_files_that_it_writes(lawn, write):
    pytest.importorskip("pgmpy")
    from pgmpy import readwrite

    writers = (readwrite.BIFWriter, readwrite.XMLBIFWriter, readwrite.NETWriter, readwrite.UAIWriter)
    soaked = [0.8 * 0.4 * 0.3, 0.2 * (0.99 * 0.3 + 0.01 * 0.9)]
    for source in (lawn, *(write(f"{at}.txt", str(writer(lawn))) for at, writer in enumerate(writers))):
        network = pc.read_network(source)
        rain, _, wet = network.names
        assert network.marginals({wet: 2})[rain].tolist() == approx(np.divide(soaked, sum(soaked)))


def test_pgmpy_tables_meet_by_the_names_of_states(write):
    pytest.importorskip("pgmpy")
    from pgmpy import models
    from pgmpy.factors.discrete import DiscreteFactor
    from pgmpy.readwrite import UAIWriter

    pair = DiscreteFactor([7, "a"], [3, 2], range(6), {7: [1, 2, 3], "a": ["x", "y"]})
    single = DiscreteFactor(["a"], [2], [10, 1], {"a": ["y", "x"]})
    markov = getattr(models, "DiscreteMarkovNetwork", models.MarkovNetwork)([("a", 7)])  # renamed in 1.1
    graph = models.FactorGraph([("a", pair), (7, pair), ("a", single)])
    for model in (markov, graph):
        model.add_factors(pair, single)
        network = pc.read_network(model)
        assert network.states == {"a": ["x", "y"], "7": [1, 2, 3]}
        assert network.log_partition({7: 3}).exp().item() == approx(4 * 1 + 5 * 10)
    markov.remove_factors(single)
    assert (
        pc.read_network(write("a", str(UAIWriter(markov)))).factors[0].table.tolist() == pair.values.tolist()
    )
    markov.add_factors(DiscreteFactor(["a"], [2], [1, 1], {"a": ["x", "z"]}))
    with pytest.raises(ValueError, match=r"a has the states \{x, z\} in one table"):
        pc.read_network(markov)


def test_pgmpy_models_that_cannot_be_read(lawn):
    pytest.importorskip("pgmpy")
    from pgmpy.factors.continuous import LinearGaussianCPD
    from pgmpy.models import DynamicBayesianNetwork, LinearGaussianBayesianNetwork

    gaussian = LinearGaussianBayesianNetwork([("height", "weight")])
    gaussian.add_cpds(LinearGaussianCPD("height", [0], 1))
    lawn.remove_cpds("wet")
    for model, message in [
        (gaussian, "height has a LinearGaussianCPD"),
        (lawn, "wet has no table"),
        (DynamicBayesianNetwork(), "got DynamicBayesianNetwork"),
        (7, "expected a path"),
    ]:
        with pytest.raises(ValueError, match=message):
            pc.read_network(model)
