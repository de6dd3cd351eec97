import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
for name in [name for name in os.environ if name.startswith(("AWS_", "ROLLTAP_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-west-2",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    OTEL_SDK_DISABLED="true",
)
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
# No saved model.
os.environ["XDG_CONFIG_HOME"] = "/nonexistent"

import gc
from functools import cache

import httpx
import httpx2
import pytest
from hypothesis import settings

from rolltap.rollouts import scoring
from rolltap.server import server
from rolltap.templates import loading
from tests.support import models, vision
from tests.support.rig import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--templates", help="A folder of further chat templates for the conformance test.")


def pytest_collection_modifyitems(items):
    for item in items:
        # These tiers install an environment, or build an image, the first time that they run.
        if any(item.get_closest_marker(tier) for tier in ("real", "slow", "harbor", "image", "clients")):
            item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture(autouse=True, scope="session")
def _load_each_tokenizer_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "load_tokenizer", cache(loading._from_transformers))
        patch.setattr(server, "load_template", models.load_template)
        patch.setattr(scoring, "RETRY_SECONDS", 0)
        yield


@pytest.fixture(autouse=True, scope="session")
def _load_certificates_once():
    """Many tests make a client for each call, and loading its certificates would take most of their time."""
    certificates = httpx.create_ssl_context()
    with pytest.MonkeyPatch.context() as patch:
        for library in (httpx, httpx2):
            patch.setattr(library._transports.default, "create_ssl_context", lambda **_: certificates)
        yield


def pytest_collection_finish():
    # Each full collection would otherwise walk every module that the tests have imported.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def make_rig(tmp_path):
    rigs = []

    def make(*arguments, **options):
        rigs.append(Rig(tmp_path / "store", *arguments, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return models.tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    return vision.make_qwen(tmp_path_factory.mktemp("qwen"))
