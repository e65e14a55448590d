"""A small task for agents, which `configs/agent.py` trains on. It is also an example of a `step_environment`."""

import random
import re

__all__ = ["Archive"]

_NAMES = ("Anna", "Boris", "Clara", "David", "Emma", "Felix", "Grace", "Henry", "Irene", "Jack", "Laura", "Martin")
_FACTS = {
    "city": ("Paris", "Rome", "Berlin", "Madrid", "Tokyo", "Cairo", "Lima", "Oslo", "Dublin", "Vienna"),
    "pet": ("cat", "dog", "rabbit", "parrot", "horse", "turtle", "mouse", "snake", "goat", "frog"),
    "job": ("baker", "nurse", "pilot", "farmer", "lawyer", "painter", "teacher", "driver", "singer", "doctor"),
}


class Archive:
    """The model is asked for a fact about a person. It must name the person to get their file, and then answer.

    Each case has files of its own, so an answer can't be learned by heart. The reward is 1 for an answer that has the
    right fact and no other, and otherwise 0.

    Example:
        >>> archive = trainer.rl.Archive()
        >>> print(archive.reset(case=0))
        Name a person to see their file. What is the pet of Grace?
        >>> archive.step("Grace, please.")
        ('File: city: Paris, pet: horse, job: singer.', 0.0, False, {})
        >>> archive.step("A horse.")
        ('', 1.0, True, {})
    """

    def reset(self, case: int) -> str:
        """Starts the case with this number, and returns the question."""
        draws = random.Random(case)
        self._name, self._asked = draws.choice(_NAMES), draws.choice(list(_FACTS))
        self._file = {kind: draws.choice(values) for kind, values in _FACTS.items()}
        self._has_file = False
        return f"Name a person to see their file. What is the {self._asked} of {self._name}?"

    def step(self, text: str) -> tuple[str, float, bool, dict[str, object]]:
        """Takes the model's turn, and returns the observation, the reward, whether the case is closed, and no info."""
        words = set(re.findall(r"\w+", text.casefold()))
        if self._has_file:
            named = [value for values in _FACTS.values() for value in values if value.casefold() in words]
            return "", float(named == [self._file[self._asked]]), True, {}
        self._has_file = self._name.casefold() in words
        facts = ", ".join(f"{kind}: {value}" for kind, value in self._file.items())
        return f"File: {facts}." if self._has_file else "Whose file?", 0.0, False, {}
