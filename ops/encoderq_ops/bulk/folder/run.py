"""One run of `encoderq run`, from the list of its inputs to its totals."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

import redis

from encoderq import EncoderqError, cancels
from encoderq.connection import connect
from encoderq.retries import retry_outages
from encoderq.transport import finish
from encoderq_ops.bulk.folder.inputs import Input
from encoderq_ops.bulk.folder.manifest import DRAFTS, Manifest, remove_outputs, resume
from encoderq_ops.bulk.folder.plan import Plan, Report
from encoderq_ops.bulk.folder.processes import Processes, Waiting
from encoderq_ops.bulk.folder.results import own_columns
from encoderq_ops.bulk.folder.stores import drafts_in
from encoderq_ops.bulk.progress import JobWatch, Progress
from encoderq_ops.bulk.sending import PATIENCE_S, patient_dispatcher, try_one


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The flags that only the command's own process needs."""

    model: str | None
    processes: int
    restart: bool
    overwrite: bool
    quiet: bool


@dataclass
class Totals:
    """What the inputs so far add up to. `done` counts rows, or seconds of audio."""

    skipped: int = 0
    failed_before: int = 0
    others: int = 0
    written: int = 0
    unreadable: int = 0
    done: float = 0
    failed: int = 0
    truncated: int = 0
    bytes_done: float = 0
    #: The first input of which each note was made, and of how many.
    notes: dict[str, str] = field(default_factory=dict)
    times_noted: Counter[str] = field(default_factory=Counter)

    def add(self, source: Input, before: Report, now: Report) -> None:
        self.done += now.done - before.done
        self.failed += now.failed - before.failed
        self.truncated += now.truncated - before.truncated
        self.bytes_done += (now.fraction - before.fraction) * source.size
        if now.has_ended:
            self.written += not now.error
            self.unreadable += bool(now.error)
            for note in now.notes:
                self.notes.setdefault(kind := note.partition(":")[0], f"{source.location}: {note}")
                self.times_noted[kind] += 1


def run_all(inputs: Sequence[Input], plan: Plan, choices: Choices) -> Totals:
    with Processes(min(choices.processes, len(inputs))) as processes:
        plan = replace(
            plan, sample=try_one(plan.redis, plan.tenant, choices.model, plan.items, plan.options)
        )
        _refuse_taken_names(plan)
        with drafts_in(plan.out, DRAFTS):
            old, new = Manifest.load(plan.out), Manifest(job=plan.job, settings=plan.settings)
            if choices.restart:
                _restart(plan, old, inputs)
            left = resume(
                plan.out, old, new, inputs, reading=plan.reading, overwrite=choices.overwrite
            )
            if old.job:
                finish(
                    patient_dispatcher(plan.redis, plan.tenant, plan.sample.model).cancel_job(
                        old.job
                    )
                )
            totals = Totals(len(inputs) - len(left.to_do), left.failed_rows, left.others)
            unit = "s" if plan.task == "transcribe" else "rows"
            with closing(Progress(0, is_quiet=choices.quiet, unit=unit)) as progress:
                changed = f", {left.changed:,} of which have changed" if left.changed else ""
                progress.say(
                    f"Running {plan.task} with {plan.sample.model} as job {plan.job}, on "
                    f"{len(left.to_do):,} of {len(inputs):,} input(s){changed}."
                )
                try:
                    _follow(processes, plan, left.to_do, totals, progress)
                except BaseException:
                    processes.close()
                    with suppress(redis.RedisError), connect(plan.redis) as connection:
                        cancels.store(connection, "job", [plan.job])
                    raise
    return totals


def _follow(
    processes: Processes, plan: Plan, inputs: Sequence[Input], totals: Totals, progress: Progress
) -> None:
    watch = retry_outages(lambda: JobWatch(connect(plan.redis), plan.job), PATIENCE_S)
    by_name, size = {each.name: each for each in inputs}, sum(each.size for each in inputs)
    latest: dict[str, Report] = {}
    for message in processes.run(plan, inputs):
        if isinstance(message, Waiting):
            progress.waiting(message.why)
        elif message:
            name = message.name
            totals.add(by_name[name], latest.pop(name, Report(name)), message)
            if not message.has_ended:
                latest[name] = message
            elif message.error:
                progress.say(f"Error: {message.error}", even_if_quiet=True)
            progress.update(totals.done, totals.failed, totals.bytes_done / (size or 1))
        else:
            watch.check()


def _restart(plan: Plan, old: Manifest, inputs: Sequence[Input]) -> None:
    if both := {(plan.out / x).real for x in old.inputs} & {x.location.real for x in inputs}:
        raise EncoderqError(f"--restart would delete the input {both.pop()}; choose another --out")
    remove_outputs(plan.out, [*old.inputs], plan.out.files())


def _refuse_taken_names(plan: Plan) -> None:
    if plan.keep and (taken := set(plan.keep) & set(own_columns(plan))):
        raise EncoderqError(f"{plan.task} writes a column {taken.pop()!r}, so that cannot be kept")
