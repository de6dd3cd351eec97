"""Opens the gateway through which a driver's agents reach their model: a running one, or a new one."""

import os
import secrets
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rolltap.client import GatewayClient
from rolltap.config import DriverConfig
from rolltap.engines.base import Engine
from rolltap.errors import SetupError
from rolltap.rollouts.agents import keys
from rolltap.rollouts.agents.base import Place
from rolltap.utils.http import is_loopback, key_in

if TYPE_CHECKING:
    from rolltap.server.other_models import Api, Providers
    from rolltap.server.upstream import Provider

# The driver's deadline ends a rollout, so its session must not expire first.
_IDLE_SECONDS = 7 * 24 * 3600


def open_gateway(config: DriverConfig, engine: str | Engine | None, place: Place) -> GatewayClient:
    server = config.server
    if config.gateway:
        return GatewayClient(config.gateway, admin_key=server.admin_key)
    from rolltap.server.gateway import Gateway
    from rolltap.server.upstream import Provider

    if config.advertise_url and not server.port:
        server = server.update(port=_port_of(config.advertise_url))
    if place == "container" and is_loopback(server.host) and not config.advertise_url:
        # A container has a loopback of its own.
        server = server.update(host="0.0.0.0")
    # With an admin key, an agent's own key opens its model and nothing else.
    server = server.update(admin_key=server.admin_key or secrets.token_urlsafe(), idle_timeout=_IDLE_SECONDS)
    provider = (
        Provider(config.base_url, key_in(config.api_key_env, "--api-key-env")) if config.base_url else None
    )
    settings: dict[str, Any] = vars(server) | {"engine": provider or engine or server.engine or None}
    others = _other_models(provider) if config.policy_names else None
    return Gateway(**settings, other_models=others, for_run=True)


def _other_models(fallback: "Provider | None") -> "Providers":
    """Return where this shell's clients would send their calls, or else the provider under evaluation."""
    from rolltap.server.upstream import Provider

    def provider(variable: str, address: str | None, public: str) -> Provider | None:
        key = os.environ.get(variable, "").strip().replace(keys.PLACEHOLDER_KEY, "")
        return Provider(address or public, key or "EMPTY") if key or address else fallback

    openai = provider("OPENAI_API_KEY", keys.openai_address(), keys.PUBLIC_ADDRESSES[0])
    anthropic = provider("ANTHROPIC_API_KEY", keys.anthropic_address(), keys.PUBLIC_ADDRESSES[1])
    providers: dict[Api, Provider | None] = {"openai": openai, "anthropic": anthropic}
    return {api: provider for api, provider in providers.items() if provider}


def _port_of(advertise_url: str) -> int:
    with suppress(ValueError):
        if port := urlsplit(advertise_url).port:
            return port
    raise SetupError("--advertise-url has no port. Give --port, so that its traffic can reach the gateway.")
