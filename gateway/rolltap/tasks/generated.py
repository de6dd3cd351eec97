"""Benchmarks that reasoning-gym generates, with no download."""

import json
from dataclasses import dataclass

from rolltap.errors import SetupError, missing_extra
from rolltap.tasks import prompts
from rolltap.tasks.task import Task, TaskSet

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
SIZES = {"test": 200, "train": 2000}
# Task i is drawn from the seed `first + i`, so each split and seed gets a range of its own.
SEED_RANGE = 10_000_000


@dataclass(frozen=True)
class Generated:
    generator: str
    category: str
    source = "reasoning-gym"
    grader = "reasoning-gym"
    gated = False

    @property
    def name(self) -> str:
        return f"gym/{self.generator}"

    @property
    def splits(self) -> list[str]:
        return list(SIZES)

    def load(self, split: str, limit: int | None, seed: int) -> TaskSet:
        size = limit or SIZES[split]
        if size > SEED_RANGE:
            raise SetupError(f"{self.name} makes at most {SEED_RANGE:,} tasks for a seed. Lower the limit.")
        try:
            import reasoning_gym
        except ImportError:
            raise missing_extra("benchmarks", f"The benchmark {self.name}") from None
        first = (2 * seed + (split == "train")) * SEED_RANGE
        entries = reasoning_gym.create_dataset(self.generator, size=size, seed=first)
        tasks = []
        for index, entry in enumerate(entries):
            fields = {
                "prompt": f"{entry['question'].rstrip()}\n\n{prompts.TAGGED}",
                "question": entry["question"],
                "answer": entry["answer"],
                "generator": self.generator,
                # Only the scorer reads it. As text, integers beyond 64 bits survive any JSON library.
                "puzzle": json.dumps(entry["metadata"]),
            }
            name = f"{self.generator}-{split}-{first + index}"
            tasks.append(Task(name, fields, f"{self.name} ({split}), task {index + 1}"))
        return TaskSet(self.name, split, tasks, self.grader)
