"""A learner and an engine with no model. They let the training loop run in milliseconds."""

import json
import random

from rolltap.engines.base import Chunk, EngineInfo
from rolltap.errors import EngineUnavailable
from rolltap.sampling import VersionSpan
from tests.support.releases import write_adapter

LOGPROB = -1.0


class FakeEngine:
    """Each reply is two tokens that follow from the seed, and then the end of the turn."""

    name = "the fake engine"

    def __init__(self):
        self.version = "0"
        # While this is above 0 the engine is down. Each offer of weights that it refuses counts it down.
        self.outage = 0

    async def describe(self):
        return EngineInfo(4096, "temperature")

    async def generate(self, generation):
        if self.outage:
            raise EngineUnavailable("The fake engine is down.")
        words = random.Random(generation.sampling.seed).choices(range(1000, 2000), k=2)
        ids = [*words, max(generation.stop_ids)][: generation.sampling.max_tokens]
        finish = "stop" if len(ids) == 3 else "length"
        yield Chunk(ids, [LOGPROB] * len(ids), [], finish, [VersionSpan(0, len(ids), self.version)])

    async def aclose(self):
        """The engine holds nothing."""


class FakeLearner:
    """Its `weights` list the sessions that each step learned from. It serves every start of a test's runs."""

    is_seeded = True
    optimizer_steps = 0

    def __init__(self):
        self.engine = FakeEngine()
        self.weights = []
        # The rows of each update, and each version that the engine took, over all starts.
        self.updates = []
        self.published = []
        # A test replaces these to act, or to raise, before an update or a save and after a publication.
        self.on_update = self.on_save = lambda: None
        self.on_publish = lambda version: None
        # A test replaces this to give an update more metrics, from its rows.
        self.measure = lambda rows: {}

    def open(self, config):
        self.config = config
        return self

    async def begin(self, run_folder, checkpoint):
        self.weights = weights_in(checkpoint) if checkpoint else []

    async def update(self, minibatches):
        self.on_update()
        rows = [row for minibatch in minibatches for row in minibatch]
        self.updates.append(rows)
        self.weights.append(sorted({row.session_id for row in rows}))
        self.optimizer_steps += len(minibatches)
        return {"loss": 1 / len(self.weights)} | self.measure(rows)

    async def loss(self, rows):
        return 1 / (1 + len(self.weights))

    async def publish(self, version):
        if self.engine.outage:
            self.engine.outage -= 1
            raise EngineUnavailable("The fake engine is down.")
        self.engine.version = version
        self.published.append(version)
        self.on_publish(version)

    async def save(self, checkpoint):
        self.on_save()
        (checkpoint / "weights.json").write_text(json.dumps(self.weights))

    async def export(self, output):
        (output / "weights.json").write_text(json.dumps(self.weights))
        return str(output)

    async def export_adapter(self, folder):
        write_adapter(folder, self.config.model, self.weights)

    async def start_from(self, adapter):
        self.weights = weights_in(adapter)

    async def aclose(self):
        """The learner holds nothing."""


def weights_in(folder):
    return json.loads((folder / "weights.json").read_text())
