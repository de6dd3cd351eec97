"""The coding tutorial, as it is written, with the template's own model."""

import re
import subprocess

from tests.real.harbor.common import containers
from tests.support.commands import metrics_in
from tests.support.processes import ROOT


def test_from_a_repository_to_two_training_steps(tmp_path):
    page = (ROOT / "docs/tutorials/coding.md").read_text()
    script = "".join(re.findall(r"^```sh\n(.*?)^```$", page, re.DOTALL | re.MULTILINE))
    script = script.replace("pip install '.[harbor,local]'", "")
    before = containers()
    output = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    print(output)
    assert re.findall(r"mean reward +([\d.]+)", output) == ["1.000", "0.000"]
    steps = metrics_in(tmp_path / "coder/rolltap-store")
    assert [step["step"] for step in steps] == [0, 1]
    assert max(step["logprob_gap_max"] for step in steps if step["rows"]) < 1e-3
    assert (tmp_path / "coder/adapter/adapter_config.json").exists()
    assert containers() == before
