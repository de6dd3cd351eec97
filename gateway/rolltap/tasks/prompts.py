"""The wording that asks for an answer in the form that its grader reads."""

from string import ascii_uppercase

MATH = "Work it out step by step, and put the final answer in \\boxed{}."
SHORT = 'End your reply with a line "Answer: ...", which holds the answer alone, in as few words as possible.'
TAGGED = "End your reply with the answer alone between <answer> and </answer>."
CODE = "Reply with the complete solution in one ```python block."


def with_choices(question: str, choices: list[str]) -> str:
    options = "\n".join(f"{ascii_uppercase[index]}. {choice}" for index, choice in enumerate(choices))
    return (
        f'{question}\n\n{options}\n\nEnd your reply with a line "Answer: X", where X is one option\'s letter.'
    )
