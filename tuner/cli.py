"""This is the `tuner` command. Each subcommand imports what it needs only when it runs."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from runtime.errors import UserError

DEFAULT_FOLDER = Path("studies/built-in")

app = typer.Typer(
    help="Should you speculate, how, and is it still paying off?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[
    Path, Argument(metavar="CONFIG", help="An engine config, such as tuned.yaml.")
]
Folder = Annotated[Path, Argument(metavar="DIR", help="A study's folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Port = Annotated[int, Option(min=0, max=65535)]


@app.command()
def init(
    target: Annotated[str, Argument(help="A model's name on the Hugging Face hub, or its path.")],
    draft: Annotated[list[str] | None, Option(help="[default: its family's small models]")] = None,
    engine: Annotated[str, Option(help="The engine that you serve with.")] = "builtin",
    output: Path = Path("study.yaml"),
) -> None:
    """Write a commented study for a target, and check its drafts."""
    from tuner.commands.init import init_study

    init_study(target, draft or [], engine, output)


@app.command()
def run(
    study: Annotated[Path | None, Argument(help="Leave it out for the built-in study.")] = None,
    out: Annotated[Path | None, Option(help="[default: studies/ and the file's name]")] = None,
    engine: Annotated[str | None, Option(help="Measure on this engine, not the study's.")] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread it over a Ray cluster, or `local`.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only check and estimate.")] = False,
    dashboard: Annotated[bool, Option("--dashboard", help="Show it live in a browser.")] = False,
    port: Annotated[int, Option(min=1, max=65535, help="The dashboard's port.")] = 8501,
    metrics_port: Annotated[
        int | None, Option(min=1, max=65535, help="Serve the engine's /metrics on loopback.")
    ] = None,
) -> None:
    """Tune speculative decoding. The same command resumes."""
    from tuner.commands.options import RunOptions

    folder = out or (DEFAULT_FOLDER.with_name(study.stem) if study else DEFAULT_FOLDER)
    options = RunOptions(engine, ray, port if dashboard else None, metrics_port)
    if dry_run:
        from tuner.commands.dry_run import dry_run as check

        return check(study, options)
    from tuner.commands.run import run_study

    raise typer.Exit(run_study(study, folder, options))


@app.command()
def dashboard(folder: Folder = DEFAULT_FOLDER, port: Port = 8501) -> None:
    """Show a study in the browser, live while it runs."""
    from tuner.commands.dashboard import dashboard_process

    with dashboard_process(folder, port) as process:
        raise typer.Exit(process.wait())


@app.command()
def report(
    folder: Folder,
    output: Annotated[Path | None, Option(help="[default: DIR/report.html]")] = None,
    with_text: Annotated[bool, Option("--with-text", help="Include one answer's text.")] = False,
) -> None:
    """Write what a study found as one HTML file that needs no network."""
    from tuner.report.html import write_report

    print(write_report(folder, output or folder / "report.html", with_text))


@app.command()
def export(
    folder: Folder,
    to: Annotated[str, Option(help="vllm, aphrodite, sglang, llama.cpp or trtllm.")],
    output: Annotated[Path | None, Option(help="[default: standard output]")] = None,
    unverified: Annotated[bool, Option("--unverified", help="Though not measured on it.")] = False,
) -> None:
    """Write a study's winner as another engine takes it."""
    from tuner.commands.export import export_study

    export_study(folder, to, output, unverified)


@app.command()
def watch(
    urls: Annotated[list[str], Argument(metavar="URL...", help="Replicas of one deployment.")],
    study: Annotated[Path | None, Option(metavar="DIR", help="Compare with this study.")] = None,
    once: Annotated[bool, Option("--once", help="Report totals since the engine started.")] = False,
    prometheus: Annotated[bool, Option("--prometheus", help="URL is a Prometheus server.")] = False,
    interval: Annotated[float, Option(min=0.1, help="Seconds between scrapes.")] = 10,
    window: Annotated[
        float, Option(min=1, max=3600, help="Seconds that each report covers.")
    ] = 300,
    api_key: Annotated[str | None, Option(envvar="TUNER_WATCH_KEY")] = None,
    as_json: AsJson = False,
) -> None:
    """See whether speculation is still paying off in production."""
    from tuner.commands.watch import watch_engines
    from tuner.engines.metrics import MetricsSource

    sources = [MetricsSource(url, prometheus, api_key) for url in urls]
    watch_engines(sources, study, once, as_json, interval, window)


@app.command()
def monitoring(
    study: Annotated[Path | None, Option(metavar="DIR", help="Alert against this study.")] = None,
    output: Annotated[Path, Option(help="A folder.")] = Path(),
) -> None:
    """Write Prometheus rules and a Grafana dashboard for what `watch` shows."""
    from tuner.commands.monitoring import write_monitoring

    write_monitoring(output, study)


@app.command()
def serve(
    config: ConfigFile,
    port: Port = 8000,
    host: Annotated[str, Option(help="Any but a loopback address needs an API key.")] = "127.0.0.1",
    api_key: Annotated[str | None, Option(envvar="TUNER_API_KEY")] = None,
    model_name: Annotated[str | None, Option(help="[default: the config's target]")] = None,
) -> None:
    """Serve a config over the OpenAI API. SIGHUP reloads it, and SIGTERM drains."""
    from tuner.commands.serve import serve_config

    serve_config(config, host, port, api_key, model_name)


@app.command()
def bench(config: ConfigFile, study: Path, as_json: AsJson = False) -> None:
    """Measure one config on a study's workload."""
    from tuner.commands.bench import bench_config

    bench_config(config, study, as_json)


@app.command()
def verify(
    config: ConfigFile,
    prompts: Annotated[Path | None, Option(help="[default: the packaged prompts]")] = None,
    count: Annotated[int, Option(min=1, max=2048, help="How many prompts to sample.")] = 8,
    max_tokens: Annotated[int, Option(min=1)] = 48,
    min_acceptance: Annotated[float, Option(min=0, max=1, help="Fail below this rate.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Check that a config's speculation changes no answer."""
    from tuner.commands.verify import verify_config

    raise typer.Exit(verify_config(config, prompts, count, max_tokens, min_acceptance, as_json))


@app.command()
def workload(file: Path, as_json: AsJson = False) -> None:
    """Show what is read from a prompt file or a trace."""
    from tuner.commands.workload import show_workload

    show_workload(file, as_json)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text, on an ASCII terminal
    try:
        app(prog_name="tuner")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
