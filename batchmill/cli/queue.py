"""The commands that work on a queue: they need only the light client."""

from datetime import datetime, timedelta
from functools import partial
from typing import Annotated

import typer
from typer import Option

from batchmill.cli import options, progress
from batchmill.cli.options import AsJson, BatchId, FailOn, Url
from batchmill.cli.reports import (
    counted_as,
    local_time,
    print_json,
    print_status,
    print_table,
    print_usage,
    print_verification,
)
from batchmill.client import GROUPINGS, Client
from batchmill.follow import State, Status
from batchmill.outputs import STANDARD_OUTPUT, check_writable
from batchmill.protocol import DEFAULT_OWNER, BatchNotFound, InvalidInput, Refusals
from batchmill.quality import DEFAULT_AGREE, is_escalated


@options.takes_input
def submit(
    input: options.Input,
    model: Annotated[str | None, Option(help="Use this model for every row.")] = None,
    owner: options.Owner = DEFAULT_OWNER,
    priority: Annotated[int, Option(help="Higher goes first.")] = 0,
    key: Annotated[str | None, Option(help="The same key and rows give the same batch.")] = None,
    deadline: Annotated[
        str | None, Option(metavar="TIME", help="Expire unfinished rows after, say, 12h.")
    ] = None,
    cache: options.Cache = None,
    strict: options.Strict = False,
    no_dedupe: options.NoDedupe = False,
    wait: options.Wait = False,
    fail_on: FailOn = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Queue a batch and print its id."""
    overrides = input.overrides()
    items = input.rows()
    seconds, refusals = options.deadline_from(deadline), Refusals()
    if fail_on and not wait:
        raise typer.BadParameter("it needs --wait", param_hint="--fail-on")
    with Client(url) as client:
        batch = client.submit(
            progress.counted(items, "reading"),
            model=model,
            overrides=overrides,
            owner=owner,
            priority=priority,
            key=key,
            deadline=seconds,
            cache=cache,
            strict=strict,
            dedupe=not no_dedupe,
            on_refusal=refusals.add,
        )
        progress.tell_refusals(refusals, batch)
        progress.tell_reuse(batch.status())
        if not as_json:
            print(batch.id, flush=True)
        now = progress.watch(batch) if wait else batch.status()
    if as_json:
        print_json(now)
    if wait:
        progress.tell_summary(now)
        raise options.exit_for(now, fail_on)


def status(
    id: Annotated[str | None, typer.Argument(metavar="ID", help="The batch's id.")] = None,
    key: Annotated[
        str | None, Option(help="Find it by the key that it was submitted with.")
    ] = None,
    owner: Annotated[str | None, Option(help="Whose key that is.")] = None,
    watch: Annotated[bool, Option("--watch", help="Show progress until it ends.")] = False,
    fail_on: FailOn = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show a batch's counts, tokens, flags and rate, and why it is waiting."""
    if fail_on and not watch:
        raise typer.BadParameter("it needs --watch", param_hint="--fail-on")
    if (id is None) == (key is None):
        raise typer.BadParameter("give either an ID or --key")
    with Client(url) as client:
        batch = client.batch(_with_key(client, key, owner) if id is None else id)
        now = progress.watch(batch) if watch else batch.status()
    print_status(now, as_json)
    if watch:
        raise options.exit_for(now, fail_on)


def _with_key(client: Client, key: str | None, owner: str | None) -> str:
    found = list(client.batches(owner=owner, key=key))
    if not found:
        raise BatchNotFound(
            f"no batch has the key {key!r}; `batchmill list` shows those that exist"
        )
    if found[1:]:
        owners = ", ".join(sorted(each.owner for each in found))
        raise InvalidInput(
            f"several owners have the key {key!r}; choose among {owners} with --owner"
        )
    return found[0].id


def list_batches(
    owner: Annotated[str | None, Option(help="Only this owner's batches.")] = None,
    model: Annotated[str | None, Option(help="Only those with rows for this model.")] = None,
    state: Annotated[State | None, Option(help="Only those in this state.")] = None,
    key: Annotated[str | None, Option(help="Only those with this key.")] = None,
    search: Annotated[
        str | None, Option(metavar="TEXT", help="Only those with this in a name or in metadata.")
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List the batches, newest first."""
    with Client(url) as client:
        found = client.batches(owner=owner, model=model, state=state, key=key, search=search)
        if as_json:
            for batch in found:
                print_json(batch)
            return
        batches = list(found)
    of_programs = ["calls", "steps"] if any(batch.program for batch in batches) else []
    header = ["batch", "state", "owner", "model", "key", "priority", "created"]
    header += ["rows", "succeeded", "failed", *of_programs, "ETA", "waiting"]
    print_table(header, (_listed(batch, bool(of_programs)) for batch in batches))


def _listed(b: Status, with_calls: bool) -> list[object]:
    about = [b.id, b.state, b.owner, ",".join(b.models), b.key or "", b.priority]
    left = "" if b.seconds_left is None else timedelta(seconds=round(b.seconds_left))
    rows = b.program or b
    counts = [b.program.rows if b.program else b.total, rows.succeeded, rows.failed]
    counts += [b.total - b.steps, b.steps] if with_calls else []
    return [*about, local_time(b.created_at), *counts, left, b.waiting or b.error or ""]


def results(
    id: BatchId,
    output: options.Output = STANDARD_OUTPUT,
    follow: Annotated[
        bool, Option("--follow", help="Write rows as they finish, until the batch ends.")
    ] = False,
    columns: options.Columns = None,
    raw: options.Raw = False,
    where: options.Where = None,
    text: options.Text = None,
    confidence_below: options.ConfidenceBelow = None,
    url: Url = None,
    _: Annotated[bool, Option("--json", help="Results are JSON lines by default.")] = False,
) -> None:
    """Write the results so far, in input order."""
    check_writable(output)
    with Client(url) as client:
        batch = client.batch(id)
        before = batch.status()
        write = partial(progress.write, batch, output, wait=follow, live=follow, raw=raw)
        write(where=where, text=text, confidence_below=confidence_below, columns=columns)
        now = batch.status() if follow else before
    if now.error:
        progress.tell(f"the batch has no rows: {now.error}", "batch_failed", cause=now.error)
    if follow:
        raise options.exit_for(now, None)
    if not now.done:
        left = f"{now.pending:,} of {now.total:,} {counted_as(now)}"
        note = f"the batch has not ended: {left} are pending"
        progress.tell(note, "results_incomplete", pending=now.pending, total=now.total)


def cancel(id: BatchId, url: Url = None, as_json: AsJson = False) -> None:
    """Stop a batch and keep what has finished."""
    with Client(url) as client:
        print_status(client.batch(id).cancel(), as_json)


def retry(
    id: BatchId,
    flag: Annotated[
        list[str] | None,
        Option(callback=options.flags_or_failed, help="Rerun the choices with this flag."),
    ] = None,
    where: options.Where = None,
    text: options.Text = None,
    confidence_below: options.ConfidenceBelow = None,
    model: Annotated[str | None, Option(help="Rerun them on this model.")] = None,
    settings: options.Settings = None,
    wait: options.Wait = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Rerun the failed rows, or those that you choose, and resume any that never finished."""
    overrides = options.overrides_from(settings)
    with Client(url) as client:
        now = client.batch(id).retry(
            where=where,
            text=text,
            flags=flag or (),
            overrides=overrides,
            confidence_below=confidence_below,
            model=model,
        )
        if wait:
            now = progress.watch(client.batch(id))
    print_status(now, as_json)
    if wait:
        raise options.exit_for(now, None)


def escalate(
    id: BatchId,
    model: Annotated[str, Option(help="The larger model.")],
    agree: options.Agree = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Have a larger model answer a sample, and then the rows that are too doubtful to keep."""
    share = DEFAULT_AGREE if agree is None else agree
    with Client(url) as client:
        (batch := client.batch(id)).escalate(model, agree=share, wait=False)
        while (now := progress.watch(batch)).state == "completed":
            if is_escalated(now, model, share):
                break
            batch.escalate(model, agree=share, wait=False)
    print_status(now, as_json)
    raise options.exit_for(now, None)


def verify(id: BatchId, url: Url = None, as_json: AsJson = False) -> None:
    """Read all that is stored of a batch, and list what is damaged."""
    with Client(url) as client:
        found = client.batch(id).verify()
    if as_json:
        print_json(found)
    else:
        print_verification(found)
    raise typer.Exit(options.ROWS_FAILED if found.findings else 0)


def delete(id: BatchId, url: Url = None, as_json: AsJson = False) -> None:
    """Remove a batch and its results. Its tokens stay in `usage`."""
    with Client(url) as client:
        client.batch(id).delete()
    if as_json:
        print_json({"id": id, "deleted": True})
    else:
        print(f"deleted {id}")


def usage(
    by: Annotated[str, Option(help="What to group by.")] = ",".join(GROUPINGS),
    since: Annotated[
        datetime | None,
        Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="The first day, in UTC."),
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show tokens and GPU time, those of deleted batches included."""
    groupings = [name.strip() for name in by.split(",") if name.strip()]
    if not set(groupings) <= set(GROUPINGS):
        raise typer.BadParameter(f"choose among {', '.join(GROUPINGS)}", param_hint="--by")
    with Client(url) as client:
        entries = client.usage(by=groupings, since=since.date() if since else None)
    if as_json:
        for entry in entries:
            print_json(entry)
        return
    print_usage(entries, groupings)
