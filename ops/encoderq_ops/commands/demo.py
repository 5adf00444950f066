"""`encoderq demo`."""

import tempfile
import time
from pathlib import Path

import click

from encoderq import Cancelled, Client, EmbedResult, Handle, TimedOut
from encoderq.connection import connect
from encoderq.presence import live_workers
from encoderq_ops.flags import flag, worker_package
from encoderq_ops.processes import LocalWorker, PrivateRedis

DOCUMENTS = [
    "Let the dough rest overnight in the fridge for a better crust.",
    "The night train to Vienna leaves from platform nine at ten.",
    "Tomato plants need six hours of sun and deep, regular watering.",
    "Restart the router if its status light keeps blinking orange.",
    "A puppy should have its first vaccinations at eight weeks.",
    "Index funds keep fees low by following the whole market.",
]
QUERIES = ["My internet is down", "How do I bake good bread?", "When does my dog see the vet?"]
# Seconds of work for a CPU, and still far more than a millisecond for a GPU.
LONG_JOB = [" ".join(DOCUMENTS * 3)] * 4000


@click.command("demo")
@flag("--model", default="sentence-transformers/all-MiniLM-L6-v2", metavar="ID")
def command(model: str) -> None:
    """Run a small semantic search on a private Redis and worker."""
    with worker_package(), tempfile.TemporaryDirectory(prefix="encoderq-demo-") as name:
        folder = Path(name)
        click.echo(f"Starting Redis and a worker for {model} (the first start downloads it)...")
        with (
            PrivateRedis(folder) as redis,
            LocalWorker(redis.url, folder / "worker.log", "--model", model) as worker,
            Client(redis.url) as client,
        ):
            with connect(redis.url) as connection:
                (report,) = live_workers(connection)[worker.name]["reports"].values()
            click.echo(f"Ready, on the {report['device']}.\n")
            _search(client)

            handle = client.submit("embed", texts=LONG_JOB, lane="bulk")
            handle.cancel()
            _show(f"\n{len(LONG_JOB)} texts, cancelled at once", handle)
            handle = client.submit("embed", texts=LONG_JOB, allotted_ms=5)
            _show(f"{len(LONG_JOB)} texts, allotted 5 ms", handle)
    click.echo("\nStopped the worker and Redis.")


def _search(client: Client) -> None:
    documents = client.embed(DOCUMENTS, normalize=True).vectors
    for query in QUERIES:
        start = time.perf_counter()
        (vector,) = client.embed(query, normalize=True).vectors
        milliseconds = (time.perf_counter() - start) * 1000
        scores = documents @ vector
        click.echo(f"{query}  ({milliseconds:.1f} ms)")
        click.echo(f"  {scores.max():.2f}  {DOCUMENTS[scores.argmax()]}")


def _show(what: str, handle: Handle[EmbedResult]) -> None:
    try:
        handle.get(timeout=600)
        click.echo(f"{what}: finished first")
    except (Cancelled, TimedOut) as error:
        click.echo(f"{what}: {type(error).__name__} ({error})")
