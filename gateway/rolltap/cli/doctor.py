"""`rolltap doctor`."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rolltap.checks.template import Finding
from rolltap.cli import options
from rolltap.config import Settings
from rolltap.errors import SetupError

_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red"}
# The doctor samples a few tokens at a time, so it need not wait as long as a gateway does.
_ENGINE_SECONDS = 120


def doctor(
    model: options.Model,
    engine: options.Engines = None,
    engine_type: options.EngineKind = Settings.engine_type,
    engine_key: options.EngineKey = None,
    engine_model: options.EngineModel = None,
    history: options.HistoryPolicy = Settings.history,
    chat_template: options.ChatTemplate = None,
    tool_format: options.ToolFormat = None,
    max_context: options.MaxContext = None,
    logprob_mode: options.Logprobs = None,
    routed_experts: options.RoutedExperts = False,
) -> None:
    """Show what Rolltap makes of a model, and check its engine. Fails if training would go wrong."""
    from rolltap.checks.engine import engine_findings
    from rolltap.checks.template import rehearse, template_findings
    from rolltap.cli.display import print_rows, printable
    from rolltap.templates.loading import load_template
    from rolltap.utils.interrupts import run_to_the_end

    console = Console(highlight=False, markup=False)
    template = load_template(model, chat_template, tool_format)
    findings = template_findings(model, template)
    settings = Settings(
        model=model,
        engine_type=engine_type,
        engine_key=engine_key,
        engine_model=engine_model,
        routed_experts=routed_experts,
        max_context=max_context,
        logprob_mode=logprob_mode,
        engine_timeout=_ENGINE_SECONDS,
    )

    async def examine() -> None:
        if all(finding.verdict != "fault" for finding in findings):
            rows = await rehearse(
                template, model, history=history, chat_template=chat_template, tool_format=tool_format
            )
            console.print("A sample conversation, as the model would see it. ", end="")
            print_rows(console, rows.to_pylist(), template.vocabulary)
        for url in engine or ():
            async for finding in engine_findings(template, url, settings):
                findings.append(finding)

    run_to_the_end(examine())
    if not engine:
        findings.append(Finding("engine", "not checked. Pass --engine URL if you sample from a server."))
    table = Table(box=None, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for topic, text, verdict in findings:
        table.add_row(Text(verdict, _STYLES[verdict]), topic, Text(printable(text)))
    console.print("", table)
    if faults := [finding.topic for finding in findings if finding.verdict == "fault"]:
        raise SetupError(f"Training would go wrong. The report has the fix for: {', '.join(faults)}.")
