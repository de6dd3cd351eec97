"""`rolltap serve`."""

from dataclasses import fields
from typing import Annotated

from rolltap.cli import options
from rolltap.cli.options import option
from rolltap.config import Settings
from rolltap.errors import SetupError, missing_extra
from rolltap.utils.logs import LogFormat, configure_logging


def serve(
    model: options.Model,
    engine: options.Engines = None,
    engine_type: options.EngineKind = Settings.engine_type,
    engine_key: options.EngineKey = None,
    engine_model: options.EngineModel = None,
    store: options.Store = str(Settings.store),
    journal: options.Journal = None,
    fsync: Annotated[
        bool, option("fsync", "Put each turn on the disk before answering, so that it survives power loss.")
    ] = False,
    host: Annotated[str, option("host", "The address to listen on.")] = Settings.host,
    port: Annotated[
        int, option("port", "The port to listen on; 0 takes a free one.", min=0, max=65535)
    ] = Settings.port,
    history: options.HistoryPolicy = Settings.history,
    admin_key: Annotated[
        str | None, option("admin-key", "Guards the session routes; agents then need minted keys.")
    ] = None,
    open: Annotated[bool, option("open", "Listen beyond loopback without an admin key.")] = False,
    ignore_keys: Annotated[
        bool, option("ignore-keys", "API keys name no session: for an app with one fixed key.")
    ] = False,
    chat_template: options.ChatTemplate = None,
    tool_format: options.ToolFormat = None,
    fetch_images: options.FetchImages = False,
    max_context: options.MaxContext = None,
    logprob_mode: options.Logprobs = None,
    routed_experts: options.RoutedExperts = False,
    stream_interval: Annotated[
        int, option("stream-interval", "Tokens in each burst of a stream, after its first token.", min=1)
    ] = Settings.stream_interval,
    idle_timeout: Annotated[
        float, option("idle-timeout", "Idle seconds after which a named session expires.")
    ] = Settings.idle_timeout,
    conversation_timeout: Annotated[
        float,
        option(
            "conversation-timeout", "Idle seconds after which a conversation with no session key is finished."
        ),
    ] = Settings.conversation_timeout,
    engine_timeout: Annotated[
        float, option("engine-timeout", "Seconds that a call may wait for tokens, pauses included.")
    ] = Settings.engine_timeout,
    disconnect_grace: Annotated[
        float, option("disconnect-grace", "Seconds for a retry to join a call whose client has gone.", min=0)
    ] = Settings.disconnect_grace,
    max_body: Annotated[float, option("max-body", "The largest request, in megabytes.")] = Settings.max_body,
    max_sessions: Annotated[
        int, option("max-sessions", "Open sessions that one worker may hold.")
    ] = Settings.max_sessions,
    max_calls: Annotated[
        int, option("max-calls", "Calls that one worker may run at once.")
    ] = Settings.max_calls,
    log_format: Annotated[LogFormat, option("log-format", "How the log is written.")] = Settings.log_format,
    workers: Annotated[
        int, option("workers", "Processes on this machine that share the address.", min=1)
    ] = 1,
    replicas: Annotated[
        int | None, option("replicas", "Gateways to spread over a Ray cluster, behind Ray Serve.", min=1)
    ] = None,
) -> None:
    """Serve the gateway: agents' chat calls in, exact training rows out."""
    flags = dict(locals())
    settings = Settings(**{field.name: flags[field.name] for field in fields(Settings)})
    configure_logging(log_format)
    options.raise_file_limit()

    def announce(url: str) -> None:
        source = f"{len(engine)} engine{'s' * (len(engine) > 1)}" if engine else "the embedded engine"
        shards = f"{store.rstrip('/')}/shards"
        places = f"  base_url  {url}/v1\n  viewer    {url}/ui/\n  shards    {shards}"
        print(f"Serving {model} from {source}\n{places}", flush=True)

    if workers == 1 and replicas is None:
        from rolltap.server.runner import Server

        server = Server(settings, engine or None)
        server.tune_process()
        server.run_until_stopped(lambda: announce(server.url))
    elif not engine:
        raise SetupError(
            "Each worker or replica would load the model. Serve it apart, and pass --engine URL."
        )
    elif replicas is None:
        from rolltap.server.cluster.workers import serve_workers

        serve_workers(settings, engine, workers, announce)
    elif workers > 1:
        raise SetupError("Each replica is one process. Leave out --workers, and raise --replicas instead.")
    else:
        try:
            from rolltap.server.cluster.replicas import serve_replicas
        except ImportError:
            raise missing_extra("ray", "--replicas") from None
        serve_replicas(settings, engine, replicas, announce)
