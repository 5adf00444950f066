"""`encoderq models`."""

import json
import os
import time
from pathlib import Path
from typing import Any

import click

from encoderq import desired, keys, queues
from encoderq.connection import RedisTarget, connect
from encoderq.desired import Answer, DesiredModel
from encoderq.presence import live_workers, served_models
from encoderq.retries import retry_outages
from encoderq_ops.engine_flags import max_model_len_flag
from encoderq_ops.flags import POSITIVE, flag, redis_flag, served_name
from encoderq_ops.status import printable, table

_LOOK_EVERY_S, _RECONNECT_S = 0.05, 15.0

_timeout_flag = flag(
    "--timeout", type=POSITIVE, default=600.0, help="Seconds to wait for the workers."
)


@click.group("models")
def command() -> None:
    """List, add and remove the models of running workers, and of those that start later."""


@command.command("list")
@redis_flag
@flag("--json", "as_json", is_flag=True, help="Print JSON Lines.")
def list_models(redis: str, as_json: bool) -> None:
    """Show the models that are served or have been added, and any worker that lacks one."""
    with connect(redis, may_be_replica=True) as connection:
        added = {name: model for name, model in desired.read(connection).items() if model.source}
        workers = live_workers(connection)
    rows = [_row(x, added.get(x), workers) for x in sorted({*added, *served_models(workers)})]
    if as_json:
        for row in rows:
            click.echo(json.dumps(row))
        return
    cells = [
        [x["name"], x["source"] or "--model", x["revision"] or "-", len(x["workers"])] for x in rows
    ]
    click.echo(table(["model", "from", "revision", "workers"], cells) or "None.")
    for row in rows:
        for worker, why in row["not_served"].items():
            click.echo(f"{row['name']} is not served by {worker}: {printable(why)}")


def _read_prompts(_context: click.Context, _flag: click.Parameter, given: str | None) -> Any:
    try:
        prompts = json.loads(given or "{}")
        if all(isinstance(text, str) for text in prompts.values()):
            return prompts or None
    except (ValueError, AttributeError):
        pass
    raise click.BadParameter('it must be JSON such as {"query": "query: "}')


@command.command()
@click.argument("model", metavar="[NAME=]ID[@REVISION]")
@redis_flag
# Not variables, since a worker's own could be set in the same shell.
@click.option("--replace", is_flag=True, help="Take the name from a model that is served.")
@click.option(
    "--prompts", metavar="JSON", callback=_read_prompts, help='Such as {"query": "query: "}.'
)
@max_model_len_flag
@_timeout_flag
def add(model: str, redis: str, timeout: float, **settings: Any) -> None:
    """Have the workers load a Hugging Face model or a folder, if their --allow-model permits it.

    It waits for them, and fails unless one serves the model.
    """
    name, source, revision = _read_model(model)
    with connect(redis) as connection:
        earlier = desired.read(connection).get(name)
        known, overrides_flags = (
            earlier and earlier.source,
            bool(earlier and earlier.overrides_flags),
        )
        # Also while its workers are away.
        is_taken = known or connection.hexists(keys.MODELS, name)
        if is_taken and known != source and not settings["replace"]:
            raise click.ClickException(
                f"{name} is served already; choose another name with NAME=ID, or add --replace"
            )
        settings["overrides_flags"] = overrides_flags
        asked = DesiredModel(os.urandom(8).hex(), source, revision, **settings)
        answers = _ask(connection, redis, name, asked, timeout)
        _tell_of_others(answers, "serving")
        states = [answer.state for answer in answers.values()]
        if "serving" in states:
            served_at = _revision(name, live_workers(connection))
            count = f"{states.count('serving')} of {len(states)} worker(s)"
            click.echo(f"{name} is served by {count}, at {served_at}.")
        elif states and "loading" not in states:
            desired.amend(connection, name, asked, earlier)
            raise click.ClickException(f"no worker has loaded {name}, and nothing has changed")
        else:
            cause = (
                "no worker has loaded it in time (--timeout)" if states else "no worker is alive"
            )
            way_back = "add the earlier model with --replace" if is_taken else "remove it"
            raise click.ClickException(
                f"{cause}. Workers will still load {name}, unless you {way_back}"
            )


@command.command()
@click.argument("name", callback=served_name)
@redis_flag
@_timeout_flag
def remove(name: str, redis: str, timeout: float) -> None:
    """Have the workers finish a model's work in hand, and unload it. Its queues stay."""
    with connect(redis) as connection:
        earlier = desired.read(connection).get(name)
        had_it = {x for x, beat in live_workers(connection).items() if name in beat["models"]}
        if not (had_it or earlier or connection.hexists(keys.MODELS, name)):
            raise click.ClickException(f"there is no model {name}; see encoderq models list")
        answers = _ask(
            connection,
            redis,
            name,
            DesiredModel(os.urandom(8).hex(), overrides_flags=True),
            timeout,
        )
        if left := {w: x for w, x in answers.items() if x.state != "removed" and w in had_it}:
            _tell_of_others(left, "removed")
            raise click.ClickException(f"{len(left)} worker(s) may still serve {name}")
        connection.hdel(keys.MODELS, name)
        queued = sum(depth.total for depth in queues.depths(connection, [name]).values())
    click.echo(f"Removed {name}.")
    if queued:
        click.echo(f"{queued:,} request(s) wait until it is served again, or: encoderq drop {name}")


def _read_model(given: str) -> tuple[str, str, str | None]:
    name, source, revision = keys.split_model(given)
    source = os.path.expanduser(source)  # noqa: PTH111 (Path's would drop a leading "./")
    if source.startswith((".", "/")) or os.path.isdir(source):  # noqa: PTH112 (it never raises)
        source = os.path.abspath(source)  # noqa: PTH100 (links are for each worker to resolve)
    try:
        if not source:
            raise ValueError("give a Hugging Face id or a folder")
        return keys.check_model_name(name or Path(source).name), source, revision or None
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _ask(
    connection: Any, url: str, name: str, asked: DesiredModel, timeout_s: float
) -> dict[str, Answer]:
    """Ask, and wait for every live worker's last word. One that has not given it is `loading`."""
    connection.hset(keys.DESIRED, name, asked.packed())
    give_up, patience_s = (
        time.monotonic() + timeout_s,
        max(RedisTarget(url).patience_s, _RECONNECT_S),
    )
    answers: dict[str, Answer] = {}
    while True:
        workers = retry_outages(lambda: live_workers(connection), patience_s)
        for worker, answer in list(answers.items()):
            if worker not in workers and answer.state in ("loading", "serving") and asked.source:
                answers[worker] = Answer(asked.id, "failed", "the worker ended meanwhile")
            elif worker not in workers:
                del answers[worker]
        for worker, beat in workers.items():
            answers[worker] = desired.answer_of(beat, name, asked) or Answer(asked.id, "loading")
        if all(x.state != "loading" for x in answers.values()) or time.monotonic() > give_up:
            return answers
        standing = retry_outages(lambda: desired.read(connection), patience_s).get(name)
        if not standing or standing.id != asked.id:
            raise click.ClickException(f"another command has changed {name} meanwhile")
        time.sleep(_LOOK_EVERY_S)


def _tell_of_others(answers: dict[str, Answer], wanted: str) -> None:
    for worker, (_, state, why) in sorted(answers.items()):
        if state != wanted:
            told = "has not finished" if state == "loading" else f"{state}: {printable(why)}"
            click.echo(f"{worker} {told}", err=True)


def _row(name: str, model: DesiredModel | None, workers: dict[str, Any]) -> dict[str, Any]:
    serving = {worker: beat for worker, beat in workers.items() if name in beat["models"]}
    answers = {w: desired.answer_of(beat, name, model) for w, beat in workers.items() if model}
    return {
        "name": name,
        "source": model and model.source,
        "revision": _revision(name, serving) or (model and model.revision),
        "workers": sorted(serving),
        "not_served": {w: x.why or x.state for w, x in answers.items() if x and w not in serving},
    }


def _revision(name: str, workers: dict[str, Any]) -> str | None:
    reports = (beat["reports"][name] for beat in workers.values() if name in beat["models"])
    return next((report["revision"] for report in reports), None)
