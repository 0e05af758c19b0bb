"""What `run` reuses of tables, shards, pipes and samples. The engine is simulated."""

import json
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchmill import InvalidInput
from batchmill.outputs import files
from batchmill_router.local import service
from tests.support.files import read_csv, save
from tests.support.models import altered
from tests.support.queue import MODEL, RigService, as_computed, json_lines, reused, row, write_rows

ASK = ("--model", MODEL, "--prompt", "{{ text }}")


def table(*texts):
    return "".join(f"{text}\n" for text in ("text", *texts))


@pytest.fixture
def run(cli, monkeypatch):
    def run(*arguments):
        done = cli("run", *ASK, *arguments, "-o", "out.jsonl")
        assert done.exit_code == 0, done.output
        return json_lines(Path("out.jsonl").read_text())

    run.starts = []
    monkeypatch.setattr(service, "LocalRay", partial(RigService, run.starts))
    return run


@pytest.mark.slow
def test_a_sample_is_reused_and_neither_it_nor_another_template_forfeits_a_result(run, cli):
    save("in.csv", table(*range(40)))
    sample = run("in.csv", "--limit", 2)
    whole = run("in.csv")
    assert as_computed(whole[:2]) == sample
    assert reused(whole) == [True] * 2 + [False] * 38
    assert as_computed(run("in.csv", "--limit", 39)) == as_computed(whole[:39])
    assert reused(run("in.csv", "--limit", 1, "--prompt", "{{ text }}?")) == [False]
    assert as_computed(run("in.csv")) == as_computed(whole)
    cli("run", "in.csv", *ASK, "-o", "out.csv", "--state-dir", "out.jsonl.batchmill")
    assert [line["content"] for line in read_csv("out.csv")] == list(map(str, range(40)))
    assert len(run.starts) == 3


@pytest.mark.slow
def test_reparse_reads_a_state_folder_and_starts_nothing(run, cli):
    save("in.csv", table("((Hm.))Noon."))
    run("in.csv")
    profile = {"reasoning": {"open": "((", "close": "))"}}
    save("c.yaml", json.dumps({"models": {MODEL: {"source": MODEL, "profile": profile}}}))
    cli("reparse", "out.jsonl.batchmill", "-o", "again.csv", "--config", "c.yaml")
    (line,) = read_csv("again.csv")
    assert (line["reasoning"], line["content"], len(run.starts)) == ("Hm.", "Noon.", 1)


@pytest.mark.slow
@pytest.mark.parametrize("given", ["part-*.csv", "file://%s/part-*.csv", None])
def test_only_the_rows_of_a_new_shard_run(run, given):
    def sources():  # None stands for a glob that the shell expands
        return [given.replace("%s", str(Path.cwd()))] if given else sorted(Path().glob("part-*"))

    save("part-10.csv", table("a"))
    save("part-11.csv", table("b"))
    run(*sources())
    save("part-0.csv", table("new"))
    second = run(*sources())
    assert reused(second) == [False, True, True]
    assert second[2]["batchmill"]["file"].endswith("part-11.csv")


@pytest.mark.slow
def test_a_run_on_standard_input_resumes(run, monkeypatch):
    def piped(text):
        reading, writing = os.pipe()
        os.write(writing, text.encode())
        os.close(writing)
        with os.fdopen(reading) as pipe:
            # The runner of commands replaces the real one with an object that has no descriptor.
            monkeypatch.setattr("batchmill.inputs.files.sys", SimpleNamespace(stdin=pipe))
            return run("-")

    piped(table("a"))
    assert reused(piped(table("b", "a"))) == [False, True]


@pytest.mark.slow
def test_rows_are_written_while_others_run_and_the_file_is_whole_before_the_service_stops(
    run, monkeypatch, tmp_path
):
    save("in.csv", table("a", f"hold {tmp_path}/go"))
    output, seen = save("out.jsonl", "earlier"), []
    output_line, stop = files.output_line, RigService.__exit__

    def line_that_lets_the_next_row_end(*arguments, raw):
        seen.append(Path(output).read_text())
        Path("go").touch()
        return output_line(*arguments, raw)

    def stop_after_a_look(*arguments):
        seen.append(json_lines(Path(output).read_text()))
        stop(*arguments)

    monkeypatch.setattr(files, "output_line", line_that_lets_the_next_row_end)
    monkeypatch.setattr(RigService, "__exit__", stop_after_a_look)
    assert seen == ["earlier", "earlier", run("in.csv")]


@pytest.mark.slow
def test_an_interrupt_leaves_the_earlier_output_and_no_unfinished_file(run, cli, monkeypatch):
    def interrupt(service):
        raise KeyboardInterrupt

    save("in.csv", table("hold never"))
    save("out.jsonl", "earlier")
    monkeypatch.setattr(RigService, "doing", interrupt)
    assert cli("run", "in.csv", *ASK, "-o", "out.jsonl").exit_code == 130
    assert Path("out.jsonl").read_text() == "earlier"
    assert not list(Path().glob(".*.part"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("in.csv -o in.csv", "it is the input"),
        ("in.csv -o link.csv", "it is the input"),
        ("file://in.csv -o in.csv", "it is the input"),
        ("in.csv -o schema.json --schema schema.json", "it is the input"),
        ("*.csv -o new.csv", "would take it for an input"),
        (". --documents -o new.csv", "would take it for an input"),
        (". --documents -o ../new.csv --state-dir state", "write state/service.log: . would take"),
        ("in.csv -o out.xlsx", "name it .jsonl, .csv"),
        ("in.csv -o s3://bucket/out.csv", "cannot be written to a URL"),
        ("in.csv -o out.csv --id-column id", "no column `id`; the columns are 'text'"),
        ("in.csv -o out.csv --schema schema.json", "not a valid JSON schema, at \\$.type"),
        ("in.csv absent.csv -o out.csv", "cannot read absent.csv"),
    ],
)
def test_a_mistake_is_found_before_anything_starts(cli, arguments, cause):
    Path("link.csv").symlink_to(save("in.csv", table("a")))
    save("schema.json", '{"type": "thing"}')
    with pytest.raises(InvalidInput, match=cause):
        cli("run", *ASK, *arguments.split())
    assert sorted(map(str, Path().iterdir())) == ["in.csv", "link.csv", "schema.json"]


@pytest.mark.slow
def test_run_lists_the_controls_that_its_rows_use_also_for_a_retry(cli, monkeypatch):
    listed = []

    class Noting(RigService):
        def __enter__(self):
            listed.append(self.config.models[MODEL].controls)
            return super().__enter__()

    monkeypatch.setattr(service, "LocalRay", partial(Noting, []))
    rows = [
        row("a b c", max_tokens=1, extra_body={"no_repeat_ngram_size": 2}),
        row('"top_p_decay": 0.5', return_context_logits=False),
    ]
    command = ("run", write_rows(Path("in.jsonl"), rows), "--model", MODEL, "-o", "out.jsonl")
    assert cli(*command, "--strict").exit_code == 0
    assert cli(*command, "--retry", "truncated", "--set", "top_p_decay=0.5").exit_code == 0
    assert listed == [["no_repeat_ngram_size"], ["top_p_decay", "no_repeat_ngram_size"]]


@pytest.mark.slow
def test_check_holds_a_config_to_the_controls_that_it_lists(cli):
    write_rows(Path("in.jsonl"), [row("a", top_p_decay=0.5), row("a", beam_width=2, top_p=0.5)])
    save("config.yaml", f"models: {{m: {{source: {MODEL}}}}}")
    for option, causes in (
        (("--model", MODEL), ["cannot go with `top_p`"]),
        (("--config", "config.yaml"), ["`controls: [top_p_decay]`", "cannot go with `top_p`"]),
    ):
        problems = json.loads(cli("check", "in.jsonl", *option, "--json").stdout)["problems"]
        assert all(c in p["message"] for c, p in zip(causes, problems, strict=True))


@pytest.mark.slow
def test_a_model_with_no_template_is_not_started_for_chats(run, cli):
    base = altered("plain", Path("base"))
    (base / "chat_template.jinja").unlink()
    save("in.csv", table("a", "b"))
    done = cli("run", "in.csv", "--model", base, "--prompt", "{{ text }}", "-o", "out.jsonl")
    assert done.exit_code and "has no chat template" in done.output and run.starts == []
