"""A script that reads pairs of a solution and an answer as JSON, and prints a line with the grade of each.

It exits if one pair takes more seconds than its argument allows.
"""

import faulthandler
import json
import sys
import threading


def read_solution(latex: str) -> list[object]:
    """What math-verify makes of a solution, which is nothing if it can't read the expression."""
    import math_verify

    config = [math_verify.LatexExtractionConfig()]
    seconds = 10 if threading.current_thread() is threading.main_thread() else None  # Its time limit is a signal.
    return math_verify.parse(
        latex, config, fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=seconds
    )


def main(seconds: float) -> None:
    import math_verify

    latex = math_verify.LatexExtractionConfig(
        normalization_config=math_verify.LatexNormalizationConfig(units=True),
        boxed_match_priority=0,
        try_extract_without_anchor=False,
    )
    for solution, answer in json.load(sys.stdin):
        faulthandler.dump_traceback_later(seconds, exit=True)  # Unlike a signal, this also stops code in C.
        grade = None
        if right := read_solution(solution):
            grade = float(math_verify.verify(right, math_verify.parse(answer, [latex], extraction_mode="first_match")))
        print(json.dumps(grade), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
