"""`rolltap serve`."""

import gc
from typing import Annotated

from rolltap.cli import options
from rolltap.cli.options import option
from rolltap.settings import Settings


def serve(
    model: options.Model,
    engine: options.Engines = None,
    engine_type: options.EngineKind = Settings.engine_type,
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
    chat_template: options.ChatTemplate = None,
    tool_format: options.ToolFormat = None,
    fetch_images: options.FetchImages = False,
    max_context: options.MaxContext = None,
    logprob_mode: options.Logprobs = None,
    routed_experts: Annotated[
        bool, option("routed-experts", "Record a mixture-of-experts model's routing, for replay in training.")
    ] = False,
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
) -> None:
    """Serve the gateway: agents' chat calls in, exact training rows out."""
    from rolltap.server.runner import Server

    settings = Settings(
        model=model,
        engine_type=engine_type,
        store=store,
        journal=journal,
        fsync=fsync,
        host=host,
        port=port,
        history=history,
        admin_key=admin_key,
        open=open,
        chat_template=chat_template,
        tool_format=tool_format,
        fetch_images=fetch_images,
        max_context=max_context,
        logprob_mode=logprob_mode,
        routed_experts=routed_experts,
        idle_timeout=idle_timeout,
        conversation_timeout=conversation_timeout,
        engine_timeout=engine_timeout,
        disconnect_grace=disconnect_grace,
    )
    options.raise_file_limit()
    server = Server(settings, options.one_engine(engine))
    # What start-up loaded stays for good, and the collector need not walk it again.
    gc.freeze()
    engine_name = server.service.sampler.engine.name
    shards = f"{store.rstrip('/')}/shards"
    banner = f"Serving {model} from {engine_name}\n  base_url  {server.url}/v1\n  shards    {shards}"
    server.run_until_stopped(lambda: print(banner, flush=True))
