import json

import pytest

from tests.rl_runs import one_turn
from tests.toy import write_rows
from trainer import rl
from trainer.data import Prompt
from trainer.errors import DataError
from trainer.rl.scoring import Scorer, TrainerState

WORKED = "She has 4 * 300 = <<4*300=1200>>1200 pins.\n#### 1,200"


def test_answers_may_be_several_numbers_or_missing():
    chat = [{"role": "assistant", "content": "The cat."}]
    assert rl.exact_match([chat, "12", "dog", "x"], answer=[["dog", "cat"], 12, "cat", None]) == [1, 1, 0, None]
    for reward in (rl.exact_match, rl.word_f1):
        assert reward(["", "", "nan", ""], answer=["", " ", float("nan"), []]) == [None] * 4


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        *(("8", "8.0"), ("8.", 8), ("+8", "8"), (".5", "1/2"), ("1,200", "1200"), ("0.0000001", 1e-7)),
        *(("\N{MINUS SIGN}8", "-8"), ("$4.50", "$4.5"), ("a", "A"), ("(B)", "B"), ("**Oslo**!", "oslo")),
        *(('"New York".', "New York"), ("Yes, sir.", "yes sir"), ("?", "?"), ("true", True)),
        *((r"So it is \boxed{\frac{3}{4}}.", "0.75"), ("<think>Is it 7?</think>\n8", "8")),
        *(("4 boxes of 300 make $1,200.00.", WORKED), (r"\boxed{1200} for 4 boxes", WORKED), ("#### 1200", WORKED)),
        *(("#### Step 1\nIt is 1200 pins", WORKED), ("It falls to -$3.", "2 - 5\n#### -3"), ("9-3", "#### 3")),
    ],
)
def test_the_same_answer_in_another_spelling_is_right(completion, answer):
    assert rl.exact_match([completion], [answer]) == rl.word_f1([completion], [answer]) == [1]


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        *(("8", "-8"), ("25", "2.5"), ("5", ".5"), ("12", "1/2"), ("15", "1,5"), ("5", "5!"), ("50", "50%")),
        *(("", "A"), ("the", "A"), (".", "?"), ("C", "C++"), ("x>1", "x<1"), ("(1,2)", "[1,2]"), ("f", "f'")),
        *(("9007199254740993", "9007199254740992"), ("9" * 5000, "9"), ("1e999999999", "1"), ("1/0", "1")),
        *(("<think>so 1200", WORKED), ("1200 or 300", WORKED), ("-1200", WORKED), ("", WORKED), ("She has", WORKED)),
        (r"\boxed{2^{1200}}", WORKED),
    ],
    ids=lambda text: text[:20],
)
def test_another_answer_earns_nothing(completion, answer):
    assert rl.exact_match([completion], [answer]) == rl.word_f1([completion], [answer]) == [0]


def rewarded(path, answers):
    """What `exact_match` gives an answer to each of the first rows of a file, as `Rollouts` reads them."""
    rollouts = rl.Rollouts(path=str(path), batch_size=1, max_length=4096, rewards={"exact": rl.exact_match})
    rows = [Prompt.of(rollouts.dataset.examples[number]) for number in range(len(answers))]
    scorer = Scorer([one_turn(row, [0], answer) for row, answer in zip(rows, answers, strict=True)], TrainerState(0, 1))
    return scorer.call("exact", rl.exact_match)


def test_the_answers_of_a_table_keep_their_signs_points_and_blanks(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,Answer\n1 - 9,-8\n5 / 2,2.5\n8 / 2,4.0\n2 + 2,\n")
    assert rewarded(tmp_path / "a.csv", ["8", "25", "40", ""]) == [0, 0, 0, None]
    assert rewarded(tmp_path / "a.csv", ["-8", "2.50", "4", "4"]) == [1, 1, 1, None]


def test_an_answer_may_lie_inside_a_column(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "3 * 4", "reward_model": {"ground_truth": "12"}}] * 2)
    assert rewarded(path, ["12", "13"]) == [1, 0]


def test_gsm8k_is_rewarded_on_the_final_number_from_its_file_as_it_is(shared_data):
    path = shared_data / "gsm8k" / "test.jsonl"
    numbers = [json.loads(line)["answer"].rpartition("#### ")[2] for line in path.read_text().splitlines()]
    assert set(rewarded(path, [f"3 and 4 make {number}." for number in numbers])) == {1}
    assert set(rewarded(path, [f"{number}, or rather 0.123." for number in numbers])) == {0}


def test_the_number_at_which_a_completion_is_cut_is_no_answer():
    completions = ["If 1200 pins", r"\boxed{1200}, since"]
    for reward in (rl.exact_match, rl.word_f1):
        assert reward(completions, [WORKED] * 2, completion_is_cut=[True, True]) == [0, 1]


def test_a_letter_is_no_article():
    assert rl.exact_match(["vitamin", "B C", "+ b"], ["vitamin A", "A B C", "a + b"]) == [0, 0, 0]
    assert rl.word_f1(["vitamin"], ["vitamin A"]) == [pytest.approx(2 / 3)]


def test_a_thought_may_be_a_field_of_the_message():
    messages = [
        {"reasoning_content": "Hm.", "content": "8"},
        {"reasoning_content": "Hm", "content": ""},
        {"content": "8"},
    ]
    assert rl.think_format([[message] for message in messages]) == [1, 0, 0]


def test_math_reads_the_whole_solution():
    grades = {
        (r"2\sqrt{7}", r"\sqrt{28}"): 1,
        (r"2\sqrt{7}", "2"): 0,
        (r"$2\sqrt{7}$", r"2\sqrt{7}"): 1,
        (r"\frac{1}{2} + x", r"\frac{1}{2}"): 0,
        ("(3, 4]", "(3, 4]"): 1,
        ("(3, 4]", "4"): 0,
        (r"Since $x = 1$, we get $\boxed{4\pi}$ for $r = 2$.", r"4\pi"): 1,
        (r"\text{no real roots}", r"\text{no real roots}"): 1,
        (WORKED, "1200"): 1,
        (1e-7, "10^{-7}"): 1,
        ("1e3", "1000"): 1,
        ("Yes", "Yes"): 1,
        (r"\frac{1}{2} +* \sqrt{", r"\frac{1}{2}"): None,
        ("see the proof on page 3", "3"): None,
        (None, "None"): None,
    }
    found = rl.math_accuracy([rf"\boxed{{{answer}}}" for _, answer in grades], [solution for solution, _ in grades])
    assert dict(zip(grades, found, strict=True)) == grades


def test_a_solution_that_can_not_be_read_is_a_bad_row():
    rows = [{"prompt": "Solve.", "Solution": each} for each in (r"2\sqrt{7}", "see the proof", "", "12")]
    fields = {"source": rows, "batch_size": 1, "rewards": {"math": rl.math_accuracy}}
    with pytest.raises(DataError, match=r"(?s)source\[1\].*can't read the solution 'see the proof'"):
        _ = rl.Rollouts(**fields).dataset
    kept = rl.Rollouts(**fields, skip_bad_rows=True).dataset.examples
    assert [Prompt.of(kept[i]).place for i in range(len(kept))] == ["source[0]", "source[2]", "source[3]"]


@pytest.mark.slow
def test_a_slow_answer_is_wrong(monkeypatch, capsys):
    monkeypatch.setattr("trainer.rl.rewards._SECONDS_TO_GRADE", 3)
    answers = [r"\boxed{0.5}", r"\boxed{2}", r"\boxed{5^{5^{5^{5^5}}}}", "x", r"The answer is $\frac{2}{4}$"]
    half = r"\frac{1}{2}"
    assert rl.math_accuracy(answers, solution=[f"${half}$", "3", "3", "not known", f"${half}$"]) == [1, 0, 0, None, 1]
    assert "took over 3 seconds" in "".join(capsys.readouterr())
