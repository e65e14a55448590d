import pytest

from trainer import rl


def test_answers_may_be_several_numbers_or_missing():
    chat = [{"role": "assistant", "content": "The cat."}]
    assert rl.exact_match([chat, "12", "dog", "x"], answer=[["dog", "cat"], 12, "cat", None]) == [1, 1, 0, None]


@pytest.mark.slow
def test_math_is_compared_by_value_and_a_slow_answer_is_wrong(monkeypatch, capsys):
    monkeypatch.setattr("trainer.rl.rewards._SECONDS_TO_GRADE", 3)
    answers = [r"\boxed{0.5}", r"\boxed{2}", r"\boxed{5^{5^{5^{5^5}}}}", "x", r"The answer is $\frac{2}{4}$"]
    half = r"\frac{1}{2}"
    assert rl.math_accuracy(answers, solution=[f"${half}$", "3", "3", "unknown", f"${half}$"]) == [1, 0, 0, None, 1]
    assert "took over 3 seconds" in "".join(capsys.readouterr())
