"""Drives one test of test_fuzz.py with atheris. Usage: python -m tests.support.fuzz NAME [FLAGS]"""

import logging
import sys

import atheris

with atheris.instrument_imports(include=["rolltap"]):
    from tests import test_fuzz

logging.disable(logging.ERROR)
atheris.Setup(
    [sys.argv[0], *sys.argv[2:]], getattr(test_fuzz, f"test_{sys.argv[1]}").hypothesis.fuzz_one_input
)
atheris.Fuzz()
