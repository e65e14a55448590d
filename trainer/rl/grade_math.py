"""A script that reads pairs of a solution and an answer as JSON, and prints a line with the grade of each.

It exits if one pair takes more seconds than its argument allows.
"""

import faulthandler
import json
import sys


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
        if right := math_verify.parse(solution):
            grade = float(math_verify.verify(right, math_verify.parse(answer, [latex], extraction_mode="first_match")))
        print(json.dumps(grade), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
