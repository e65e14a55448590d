import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.errors import DataError

SENTENCES = [{"tokens": ["#", "Zoë"], "tags": ["O", "B-per"]}, {"tokens": ["#go"], "tags": ["O"]}]
SAVED = {
    "tabs": "#\tO\nZoë\tB-per\n\n#go\tO",
    "spaces": "# O\nZoë  B-per \n\n\n#go O\n\n",
    "a lone tab as the break": "#\tO\nZoë\tB-per\n\t\n#go\tO\n",
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\n# SYM O O\nZoë NNP B-NP B-per\n\n#go VB B-VP O\n",
    "comments": "# sent_id = 1\n#\tO\nZoë\tB-per\n\n# the second one\n#go\tO\n",
}
TOKENS = st.text('ab1#"\xa0\u2028é', min_size=1, max_size=3)
PIECES = ["a", "1", "O", "B-x", "#", "# ", "=", " ", "\t", "\n", "\n\n", "\r", "\xa0", "\0", "-DOCSTART-", "\udcff"]


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.annotated"])
@pytest.mark.parametrize("way", SAVED)
def test_dialects(rows, way, name):
    assert rows(name, SAVED[way]) == SENTENCES


def test_a_file_without_tags_gives_tokens(rows):
    assert rows("a.conll", "Hi\nyou\n\nBye\n") == [{"tokens": ["Hi", "you"]}, {"tokens": ["Bye"]}]


def test_numbered_tokens_need_names(rows):
    text = "1\tHi\tINTJ\n2\tyou\tPRON\n"
    with pytest.raises(DataError, match=r"format\.names"):
        rows("a.conll", text)
    expected = {"id": ["1", "2"], "tokens": ["Hi", "you"], "tags": ["INTJ", "PRON"]}
    assert rows("a.conll", text, names=["id", "tokens", "tags"]) == [expected]


def test_multiword_lines_and_empty_nodes_are_no_tokens(rows):
    text = "1-2\tdel\t_\n1\tde\tADP\n2\tel\tDET\n2.1\tva\tVERB\n3\t1-2\tNUM\n"
    assert rows("a.conllu", text, names=["id", "tokens", "tags"])[0]["tokens"] == ["de", "el", "1-2"]
    assert rows("a.conll", "1\tO\n1-2\tO\n")[0]["tokens"] == ["1", "1-2"]
    with pytest.raises(DataError, match=r"format\.names"):
        rows("a.conllu", text)


@pytest.mark.parametrize("bad", ["b", "\tO", "b\tO\tO"])
def test_a_bad_line_costs_its_whole_sentence(rows, bad):
    text = f"a\tO\n{bad}\n\nc\tO\n"
    with pytest.raises(DataError, match="line 2: expected 2 columns"):
        rows("a.conll", text)
    assert rows("a.conll", text, on_bad_row=print) == [{"tokens": ["c"], "tags": ["O"]}]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.lists(st.tuples(TOKENS, st.sampled_from(["O", "B-x", "#"])), min_size=1, max_size=4), max_size=4),
    st.sampled_from(["\t", " ", "\tNN\t", " NN "]),
    st.sampled_from(["\n\n", "\n\t\n", "\r\n \r\n\r\n"]),
)
def test_any_sentences_are_read_back(rows, sentences, separator, gap):
    text = gap.join("\n".join(map(separator.join, sentence)) for sentence in sentences)
    expected = [{"tokens": [token for token, _ in each], "tags": [tag for _, tag in each]} for each in sentences]
    assert rows("a.conll", text) == expected


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_noise_gives_aligned_sentences_or_a_data_error(rows, pieces):
    errors = []
    try:
        sentences = rows("a.conll", "".join(pieces).encode(errors="surrogateescape"), errors.append)
    except DataError as error:
        sentences, errors = [], [error]
    assert all("a.conll" in str(error) for error in errors)
    for sentence in sentences:
        assert len({len(column) for column in sentence.values()}) == 1
        assert sentence["tokens"] and all(map(all, sentence.values()))
