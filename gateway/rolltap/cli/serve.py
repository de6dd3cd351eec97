"""Defines the command `rolltap serve`."""

import gc
from typing import Annotated

from rolltap.api.given import Given
from rolltap.cli.options import option, with_settings
from rolltap.config import GatewayConfig
from rolltap.errors import SetupError, missing_extra
from rolltap.utils.files import raise_file_limit
from rolltap.utils.logs import configure_logging
from rolltap.utils.memory import COLLECT_AFTER


@with_settings("serve", "model engine engine_type store host port admin_key".split())
def serve(
    given: Given,
    workers: Annotated[
        int, option("workers", "Processes on this machine that share the address.", min=1)
    ] = 1,
    replicas: Annotated[
        int | None, option("replicas", "Gateways to spread over a Ray cluster, behind Ray Serve.", min=1)
    ] = None,
) -> None:
    """Serve the gateway: agents' chat calls in, exact training rows out."""
    given.require("model")
    config = GatewayConfig().picking(given.values)
    configure_logging(config.log_format)
    raise_file_limit()

    def announce(url: str) -> None:
        count = len(config.engine)
        source = {0: "the embedded engine", 1: "1 engine"}.get(count, f"{count} engines")
        shards = f"{config.store.rstrip('/')}/shards"
        places = f"  base_url  {url}/v1\n  viewer    {url}/ui/\n  shards    {shards}"
        print(f"Serving {config.model} from {source}\n{places}", flush=True)

    if workers == 1 and replicas is None:
        # Starting makes many objects and little garbage, so collections would only slow it.
        gc.set_threshold(COLLECT_AFTER)
        from rolltap.server.server import Server

        server = Server(config)
        server.tune_process()
        server.run_until_stopped(lambda: announce(server.url))
    elif not config.engine:
        raise SetupError(
            "Each worker or replica would load the model. Serve it apart, and pass --engine URL."
        )
    elif replicas is None:
        from rolltap.server.cluster.workers import serve_workers

        serve_workers(config, workers, announce)
    elif workers > 1:
        raise SetupError("Each replica is one process. Leave out --workers, and raise --replicas instead.")
    else:
        try:
            from rolltap.server.cluster.replicas import serve_replicas
        except ImportError:
            raise missing_extra("ray", "--replicas") from None
        serve_replicas(config, replicas, announce)
