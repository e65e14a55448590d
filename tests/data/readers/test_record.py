import decimal

import pytest

from trainer.data.readers import Record
from trainer.errors import DataError


def test_names_match_regardless_of_case_and_spaces_unless_one_is_exact():
    assert Record({" Text ": "a"}).text("text") == "a"
    assert Record({"Text": "a", "text": "b"}).text("text") == "b"
    with pytest.raises(DataError, match="could be any of"):
        Record({"Text": "a", "TEXT": "b"}).get("text")


def test_a_missing_column_names_the_nearest_and_the_setting():
    with pytest.raises(DataError, match=r"no column 'prompt'.*'promt'.*columns="):
        Record({"promt": "a"}).get("prompt")
    with pytest.raises(DataError, match=r"format\.names"):
        Record({"Where is my new card?": "a"}).get("text")


def test_null_is_absent_and_empty_text_is_present():
    record = Record({"a": None, "b": ""})
    assert [record.has(name) for name in "abc"] == [False, True, False]
    with pytest.raises(DataError, match="'a' is null"):
        record.get("a")


def test_text_takes_numbers_but_no_other_values():
    assert Record({"answer": 2}).text("answer") == "2"
    for value in (["a"], True, float("nan"), b"a"):
        with pytest.raises(DataError, match="'answer' should be text"):
            Record({"answer": value}).text("answer")


@pytest.mark.parametrize(
    ("value", "number"),
    {
        3: 3, decimal.Decimal("2.5"): 2.5, " 4.5 ": 4.5, "4,5": 4.5, "0,125": 0.125, "1.250": 1.25, "−1e-2": -0.01,
        "1.250,5": 1250.5, "1,250.5": 1250.5, "1,250,000": 1250000, "1\xa0250,5": 1250.5, "４．５": 4.5,
    }.items(),
)  # fmt: skip
def test_numbers_as_people_write_them(value, number):
    assert Record({"score": value}).number("score") == number


@pytest.mark.parametrize("value", ["NaN", float("nan"), "inf", "1e999", 10**400, "", "1_0", "1,2,3", "2²", True, [1]])
def test_what_is_no_finite_number_is_refused(value):
    with pytest.raises(DataError, match="'score' should be a finite number"):
        Record({"score": value}).number("score")


def test_a_comma_before_three_digits_is_ambiguous():
    with pytest.raises(DataError, match=r"may be 1\.25 or 1250"):
        Record({"score": "1,250"}).number("score")


def test_renaming_can_swap_replace_and_copy():
    record = Record({"a": 1, "b": 2, "C": 3}, origin="here")
    assert record.renamed({"a": "b", "b": "a"}) == Record({"a": 2, "b": 1, "C": 3}, origin="here")
    assert record.renamed({"a": "c", "d": "c"}).values == {"a": 3, "b": 2, "d": 3}
    with pytest.raises(DataError, match=r"no column 'x'.*columns=\{'a': 'x'\}"):
        record.renamed({"a": "x"})


def test_a_dotted_name_leads_into_a_nested_column():
    record = Record({"reward": {"truth": {"Value": 7}}, "a.b": 1, "a": {"b": 2}})
    assert record.renamed({"answer": "reward.truth.value", "n": "a.b"}).values.items() >= {("answer", 7), ("n", 1)}
    with pytest.raises(DataError, match="Did you mean 'truth'"):
        record.renamed({"answer": "reward.trut"})
