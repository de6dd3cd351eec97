"""Makes tasks with reasoning-gym's generators, at the difficulty that a benchmark's name sets."""

import dataclasses
import difflib
import json
import re
from dataclasses import dataclass, replace
from typing import Any, get_type_hints

import msgspec

from rolltap.errors import SetupError, missing_extra
from rolltap.tasks import task
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils.json import Json

PREFIX = "gym/"
# Named one by one, because some generators must stay out: those whose scorers pass text to eval or to
# SymPy's parser, accept wrong answers or have no reference answer, and those whose tasks differ from one
# process to the next or take long to make.
GENERATORS = {
    "algebra": "polynomial_equations simple_equations",
    "algorithms": """
        base_conversion binary_alternation caesar_cipher count_primes cryptarithm game_of_life jugs
        letter_counting letter_jumble manipulate_matrix number_filtering palindrome_generation
        palindrome_partitioning rotate_matrix rotten_oranges sentence_reordering spell_backward
        string_manipulation string_splitting string_synthesis word_sequence_reversal word_sorting""",
    "arithmetic": """
        basic_arithmetic calendar_arithmetic chain_sum coin_flip count_bits decimal_chain_sum dice
        fraction_simplification gcd lcm leg_counting number_format prime_factorization products
        time_intervals""",
    "games": "emoji_mystery kakurasu mahjong_puzzle maze mini_sudoku survo tower_of_hanoi tsumego",
    "geometry": "simple_geometry",
    "graphs": "course_schedule family_relationships largest_island path_star shortest_path",
    "logic": "aiw circuit_logic knights_knaves self_reference syllogism",
    "patterns": "arc_1d color_cube_rotation modulo_grid needle_haystack rectangle_count",
}
NAMES = frozenset(name for names in GENERATORS.values() for name in names.split())
LEFT_OUT = frozenset(
    """
    ab acre advanced_geometry arc_agi bf binary_matrix bitwise_arithmetic boxnet codeio complex_arithmetic
    composite countdown decimal_arithmetic figlet_font futoshiki game_of_life_halting graph_color
    group_anagrams gsm_symbolic intermediate_integration isomorphic_strings knight_swap list_functions
    n_queens number_sequence number_sorting polynomial_multiplication pool_matrix power_function
    propositional_logic puzzle24 quantum_lock ransom_note rearc rubiks_cube rush_hour simple_integration
    sokoban spiral_matrix string_insertion sudoku word_ladder zebra_puzzles""".split()
)
SIZES = {"test": 200, "train": 2000}
# Task i is drawn from the seed `first + i`, so each split and seed gets a range of its own.
SEED_RANGE = 10_000_000
# A comma inside a list, as in `operators=["+","-"]`, starts no new option.
_NEXT_OPTION = re.compile(r",(?=\s*[A-Za-z_][\w-]*\s*=)")


@dataclass(frozen=True)
class Generated:
    generator: str
    category: str
    # These are values for the fields of the generator's config, as they were written, sorted by field.
    options: tuple[tuple[str, str], ...] = ()
    source = "reasoning-gym"
    grader = "reasoning-gym"
    gated = False

    @property
    def name(self) -> str:
        written = ",".join(f"{field}={value}" for field, value in self.options)
        return f"{PREFIX}{self.generator}{':' if written else ''}{written}"

    @property
    def splits(self) -> list[str]:
        return list(SIZES)

    def with_options(self, text: str) -> "Generated":
        """Return the benchmark with the options that follow its name, such as `min_terms=3,max_terms=5`."""
        options: dict[str, str] = {}
        for option in _NEXT_OPTION.split(text):
            field, _, value = (part.strip() for part in option.partition("="))
            field = field.replace("-", "_")
            if not field or not value or field in options:
                raise SetupError(
                    f"Cannot read {option!r} in {self.name}:{text}. "
                    f"Give each field once, as {self.name}:FIELD=VALUE,FIELD=VALUE."
                )
            options[field] = value
        return replace(self, options=tuple(sorted(options.items())))

    def load(self, split: str, limit: int | None, seed: int) -> TaskSet:
        size = limit or SIZES[split]
        if size > SEED_RANGE:
            raise SetupError(f"{self.name} makes at most {SEED_RANGE:,} tasks for a seed. Lower the limit.")
        first = (2 * seed + 1 if split == "train" else 2 * seed) * SEED_RANGE
        tasks = []
        for index, entry in enumerate(self._entries(size, first)):
            fields = {
                "prompt": f"{entry['question'].rstrip()}\n\n{task.TAGGED}",
                "question": entry["question"],
                "answer": entry["answer"],
                "generator": self.generator,
                # Only the scorer reads it. As text, integers beyond 64 bits survive any JSON library.
                "puzzle": json.dumps(entry["metadata"]),
            }
            name = f"{self.name.removeprefix(PREFIX)}-{split}-{first + index}"
            tasks.append(Task(name, fields, f"{self.name} ({split}), task {index + 1}"))
        return TaskSet(self.name, split, tasks, self.grader)

    def _entries(self, size: int, seed: int) -> list[Json]:
        try:
            import reasoning_gym
        except ImportError:
            raise missing_extra("benchmarks", f"The benchmark {self.name}") from None
        config_type = reasoning_gym.factory.DATASETS[self.generator][1]
        values = {field: self._value(config_type, field, text) for field, text in self.options}
        try:
            return list(reasoning_gym.create_dataset(self.generator, size=size, seed=seed, **values))
        except (AssertionError, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).rstrip(".") or type(error).__name__
            raise SetupError(
                f"{self.name} cannot make its tasks: {reason}. Its fields are {_fields_of(config_type)}."
            ) from error

    def _value(self, config_type: Any, field: str, text: str) -> object:
        """Return an option's value, in the type that the generator's config has for it."""
        defaults = _defaults(config_type)
        if field in ("seed", "size"):
            flag = "--seed" if field == "seed" else "--limit"
            raise SetupError(f"{self.name}: `{field}` is not set in the name. Use {flag}.")
        if field not in defaults:
            close = difflib.get_close_matches(field, defaults, n=1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise SetupError(
                f"{PREFIX}{self.generator} has no field `{field}`. {hint}"
                f"Its fields are {_fields_of(config_type)}."
            )
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        try:
            return msgspec.convert(value, get_type_hints(config_type)[field], strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(
                f"{self.name}: `{field}` cannot be {text}. {error}. Its default is {defaults[field]}."
            ) from None


def _defaults(config_type: Any) -> dict[str, str]:
    """Return the fields that a name can set, each with its default as it would be written there."""
    config = config_type()
    return {
        field.name: msgspec.json.encode(getattr(config, field.name)).decode().strip('"')
        for field in dataclasses.fields(config)
        if field.name not in ("seed", "size")
    }


def _fields_of(config_type: Any) -> str:
    return ", ".join(f"{field}={default}" for field, default in _defaults(config_type).items())
