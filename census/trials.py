"""Reads back what one template writes, whole and as a stream, and judges it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from batchmill.protocol import InvalidInput, ServiceError, parse_request
from batchmill_workers.finish import settled
from batchmill_workers.model import Model
from batchmill_workers.offline import finish_line
from batchmill_workers.prompt import render
from census.turns import ANSWER, EFFORT, QUESTION, THINKING, THOUGHT, TOOLS, Call, Writer

Verdict = Literal["exact", "refused", "wrong"]

FIRST: Call = ("tide_times", {"harbour": "North quay", "days": 3})
SECOND: Call = ("berths", {"harbour": "Süd 7", "channel": "007", "tidal": True})
NESTED: Call = ("berths", {"harbour": "West", "ships": ["Ada", "Bo"], "depth": {"low": 2.5}})
AWKWARD: Call = ("berths", {"harbour": 'South "quay",\n  <b>2</b> & (3) {4}'})
STRAY = " Also 42. "
WARNINGS = {
    "invalid_tool_call",
    "schema_mismatch",
    "stray_markup",
}  # not `sanitized`, which is mild

# What models write by their makers' documents, and their templates never render.
_THINK = f"<think>\n{THOUGHT}\n</think>\n"
DOCUMENTED = {
    "ibm-granite-granite-3.3-2B-Instruct": f"<think>{THOUGHT}</think><response>{ANSWER}</response>",
    "tool_chat_template_hunyuan_a13b": f"{_THINK}<answer>\n{ANSWER}\n</answer>",
    "unsloth-Apriel-1.5": f"{THOUGHT}\n[BEGIN FINAL RESPONSE]\n{ANSWER}\n[END FINAL RESPONSE]",
    "mistralai-Ministral-3-14B-Reasoning-2512": f"[THINK]{THOUGHT}[/THINK]{ANSWER}",
    "tool_chat_template_hermes": f"{_THINK}{ANSWER}\n<tool_call>\n</tool_call>",
    "MiMo-VL": f"<think>{THOUGHT}</think>{ANSWER}",
    "MiniMax-M1": _THINK + ANSWER,
    "phi4_mini_reasoning": _THINK + ANSWER,
}
MORE_TOKENS = {"MiMo-VL": ["<think>", "</think>"]}
# This model always reasons first, so the bare answer in its template is only a past one.
ALWAYS_REASONS = {"unsloth-Apriel-1.5"}


class Outcome(Struct, frozen=True):
    verdict: Verdict
    cause: str = ""


class Report(Struct, frozen=True):
    name: str
    outcomes: dict[str, Outcome]  # by trial, for those that the template has a form for
    reader: str = ""

    @property
    def verdict(self) -> Verdict:
        found = {outcome.verdict for outcome in self.outcomes.values()}
        return "wrong" if "wrong" in found else "refused" if "refused" in found else "exact"


class Trial(Struct, frozen=True):
    raw: str
    content: str = ""
    thought: str = ""
    calls: list[Call] = []
    variables: dict[str, Any] = {}
    may_flag: bool = False  # whether a flag is as good as the exact message


def report_on(name: str, source: str, folder: Path) -> Report:
    stem = name.partition("/")[2]
    try:
        writer = Writer(source)
        writer.write_folder(folder, MORE_TOKENS.get(stem, []))
        model = Model(folder)
    except ServiceError as error:
        return Report(name, {"answer": Outcome("refused", str(error))})
    trials = dict(_trials(writer, stem)) or {"answer": Trial(ANSWER, ANSWER)}
    outcomes = {what: _judge(model, trial) for what, trial in trials.items()}
    return Report(name, outcomes, model.tool_format.name if model.tool_format else "")


def _trials(writer: Writer, stem: str) -> Iterator[tuple[str, Trial]]:
    def rendered(content: str, thought: str, calls: list[Call], flag: bool = False) -> Trial | None:
        for variables in (THINKING, EFFORT) if thought else ({},):
            if found := writer.turn(content, thought, calls, variables):
                return Trial(found[0], content, found[1], calls, variables, flag)
        return None

    one, two = rendered("", "", [FIRST]), rendered("", "", [FIRST, SECOND])
    both = None if stem in ALWAYS_REASONS else rendered(ANSWER, "", [FIRST])
    found = {
        "answer": None if stem in ALWAYS_REASONS else rendered(ANSWER, "", []),
        "reasoning": rendered(ANSWER, THOUGHT, []),
        "call": one,
        "two calls": two,
        "call after reasoning": rendered("", THOUGHT, [FIRST]),
        "call after text": both if one and both and _is_one_turn(both.raw, one.raw) else None,
        "nested arguments": rendered("", "", [NESTED]),
        "awkward text": rendered("", "", [AWKWARD], flag=True),
    }
    if stem in DOCUMENTED:
        found["reasoning"] = Trial(DOCUMENTED[stem], ANSWER, THOUGHT, [], THINKING)
    if twice := rendered("", "", [("berths", {"harbour": "North", "channel": "South"})]):
        raw = re.sub(r"(?<!\|)channel(?!\|)", "harbour", twice.raw)
        found["repeated key"] = Trial(raw, "", twice.thought, [("berths", {})], {}, True)
    if one and two and (gap := re.search(r"(?s)North quay.*?(\W*(?:berths|name))", two.raw)):
        for n, edge in enumerate(re.finditer(r"(?<=[>}\])])", two.raw[gap.start(1) : gap.end(1)])):
            at = gap.start(1) + edge.start()
            raw = two.raw[:at] + STRAY + two.raw[at:]
            found[f"stray text {n}"] = Trial(raw, STRAY.strip(), two.thought, two.calls, {}, True)
    return ((what, trial) for what, trial in found.items() if trial)


def _is_one_turn(both: str, call: str) -> bool:
    """Some templates write a message's text as a turn of its own, or as its reasoning."""
    before, _, between = both.partition(FIRST[0])[0].partition(ANSWER)
    ending = re.findall(r"<[^<>]+>", call)[-1:]
    is_ended = any(t in between and t not in call.partition(FIRST[0])[0] for t in ending)
    return ANSWER not in both.partition(FIRST[0])[2] and not is_ended and "analysis" not in before


def _judge(model: Model, trial: Trial) -> Outcome:
    request: dict[str, Any] = {"messages": [{"role": "user", "content": QUESTION}]}
    request |= {"tools": TOOLS if trial.calls else None, "chat_template_kwargs": trial.variables}
    line = json.dumps({"model": "m", "raw": trial.raw, "request": request})
    try:
        choice = finish_line(line.encode(), lambda _: model)
    except InvalidInput as error:
        return Outcome("refused", str(error))
    message = choice["message"]
    content, thought = message["content"] or "", message["reasoning"] or ""
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
    asked = parse_request(request)
    is_open = render(model, asked)[1].reasoning_open
    for piece in re.finditer(r"\w+|\W", trial.raw):
        so_far = settled(model, asked, trial.raw[: piece.end()], is_open)
        sent = [(call.name, call.arguments) for call in so_far.calls]
        agrees = content.startswith(so_far.content) and thought.startswith(so_far.reasoning)
        if not agrees or calls[: len(sent)] != sent:
            return Outcome("wrong", f"the stream has {so_far} of {trial.raw!r}")
    found = json.dumps([content.strip(), thought.strip(), calls], sort_keys=True)
    is_exact = found == json.dumps([trial.content, trial.thought, trial.calls], sort_keys=True)
    is_warned = not WARNINGS.isdisjoint(choice["flags"])
    if (is_exact and not choice["flags"]) or (is_warned and trial.may_flag):
        return Outcome("exact")
    if "invalid_tool_call" in choice["flags"]:
        return Outcome("refused", f"its call is flagged as malformed: {trial.raw!r}")
    return Outcome("wrong", f"{trial.raw!r} gives {found}, flagged {choice['flags']}")
