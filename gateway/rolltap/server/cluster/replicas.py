"""Runs `rolltap serve --replicas N`, whose gateways are Ray actors with Ray Serve in front of them."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import aiohttp
import ray
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.types import ASGIApp

from rolltap.config import GatewayConfig
from rolltap.errors import RolltapError, SetupError
from rolltap.server.cluster.placement import Placement
from rolltap.server.cluster.router import Router
from rolltap.server.forwarding import RESTART_SECONDS, client
from rolltap.server.middleware import Guard
from rolltap.server.server import Server
from rolltap.server.sockets import check_exposure
from rolltap.sessions.ids import Slot
from rolltap.utils.logs import configure_logging

logger = logging.getLogger("rolltap")

_APPLICATION = "rolltap"
_PLACEMENT_SECONDS = 60
_PROXY_SECONDS = 120
_MAX_CALLS_PER_ROUTER = 1_000_000


class Replica:
    def __init__(self, config: GatewayConfig, slot: Slot) -> None:
        configure_logging(config.log_format)
        self._url: Future[str] = Future()
        try:
            node_config = config.update(host=ray.util.get_node_ip_address(), port=0)
            self._server = Server(node_config, slot=slot)
        except RolltapError as error:
            self._url.set_exception(error)
            return
        self._server.tune_process()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def url(self) -> str:
        return self._url.result()

    def stop(self) -> None:
        if not self._url.exception():
            self._server.stop()
            self._thread.join()

    def _serve(self) -> None:
        self._server.run_until_stopped(lambda: self._url.set_result(self._server.url))


class _Replicas:
    """Tracks each replica's address, which changes when Ray restarts it."""

    def __init__(self, actors: list[Any]) -> None:
        self.count = len(actors)
        self._actors = actors
        self._urls: dict[int, str] = {}
        self._http: aiohttp.ClientSession | None = None

    async def reach(self, number: int, *, again: bool) -> tuple[aiohttp.ClientSession, str]:
        self._http = self._http or client(aiohttp.TCPConnector(limit=0))
        if again or number not in self._urls:
            try:
                self._urls[number] = await asyncio.wait_for(
                    self._actors[number].url.remote(), RESTART_SECONDS
                )
            except (RayActorError, RayTaskError) as error:
                raise aiohttp.ClientConnectionError from error
        return self._http, self._urls[number]


def _ingress(config: GatewayConfig, actors: list[Any], nodes: int) -> Any:
    def application() -> ASGIApp:
        placement = Placement(len(actors), config)
        router = Router(_Replicas(actors), placement, config.admin_key)
        return Starlette(routes=[Mount("", Guard(router, config))])

    deployment = serve.deployment(
        serve.ingress(application)(),
        name="router",
        # Serve listens only on the head node and where a router runs. Left to itself, Ray may pack them.
        num_replicas=nodes,
        max_replicas_per_node=1,
        max_ongoing_requests=_MAX_CALLS_PER_ROUTER,
        ray_actor_options={"num_cpus": 0},
    )
    return deployment.bind()


def _listening() -> set[str]:
    return {node for node, state in serve.status().proxies.items() if state == "HEALTHY"}


def _wait_for_proxies(nodes: dict[str, str]) -> None:
    """Wait until each node's proxy listens, which `serve.run` does not. `nodes` maps IDs to addresses."""
    deadline = time.monotonic() + _PROXY_SECONDS
    while (silent := nodes.keys() - _listening()) and time.monotonic() < deadline:
        time.sleep(0.2)
    if not silent:
        return
    problem = (
        f"Ray Serve does not listen on {', '.join(sorted(nodes[node] for node in silent))}. "
        "Check that --port is free there, and that Serve was not started for the head node only."
    )
    if ray.get_runtime_context().get_node_id() in silent:
        raise SetupError(problem)
    logger.warning(problem)


def serve_replicas(config: GatewayConfig, count: int, on_ready: Callable[[str], None]) -> None:
    # A replica does not start in this folder.
    config = config.absolute()
    if Path(config.model).is_dir():
        config = config.update(model=str(Path(config.model).absolute()))
    _join_cluster()
    nodes = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    for host in (config.host, *nodes.values()):
        check_exposure(host, config)
    # A placement group's bundle stays on its node, so a restarted replica finds its journal.
    group = placement_group([{"CPU": 1}] * count, strategy="SPREAD")
    if not group.wait(_PLACEMENT_SECONDS):
        raise SetupError(f"Ray has not found {count} free CPUs in {_PLACEMENT_SECONDS} s. Lower --replicas.")
    actors = [
        ray.remote(Replica)
        .options(
            name=f"rolltap-{number}",
            max_restarts=-1,
            num_cpus=1,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, number),
        )
        .remote(config, Slot(number, count))
        for number in range(count)
    ]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        ray.get([actor.url.remote() for actor in actors])
        # Paths can hold keys, so they stay out of Serve's logs.
        quiet = {"enable_access_log": False, "log_level": "WARNING"}
        http = {"host": config.host, "port": config.port}
        serve.start(proxy_location="EveryNode", http_options=http, logging_config=quiet)
        serve.run(_ingress(config, actors, len(nodes)), name=_APPLICATION, logging_config=quiet)
        try:
            _wait_for_proxies(nodes)
            on_ready(f"http://{ray.util.get_node_ip_address()}:{config.port}")
            threading.Event().wait()
        finally:
            serve.delete(_APPLICATION)
    except RayTaskError as error:
        raise SetupError(f"The gateway did not start on Ray: {error.cause}") from None
    except KeyboardInterrupt:
        return
    finally:
        ray.wait([actor.stop.remote() for actor in actors], num_returns=count, timeout=RESTART_SECONDS)


def _join_cluster() -> None:
    try:
        ray.init(address="auto", namespace=_APPLICATION, logging_level="WARNING")
    except ConnectionError:
        raise SetupError(
            "There is no Ray cluster here. Start one with `ray start --head`, or set RAY_ADDRESS."
        ) from None
