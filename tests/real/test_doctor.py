import pytest

from tests.support import models
from tests.test_doctor import doctor

pytestmark = pytest.mark.real


def test_the_doctor_passes_the_served_model_and_no_other(sglang):
    report, passed = doctor("--engine", sglang)
    assert passed and "same tokenizer yes" in report and "logprobs temperature:" in report
    report, passed = doctor("--engine", sglang, model=models.SMOLLM3)
    assert not passed and "same tokenizer no" in report
