"""Tries every chat template of `sources`, and writes docs/census.md."""

import argparse
import logging
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from census import sources
from census.models import MODELS
from census.trials import Report, report_on

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/census.md"
HEADING = """\
<!-- `make census` writes this page. -->

# Census of models and chat templates

[Models](models.md) has the method, and says what each verdict means. No weights are loaded.
"""
TEMPLATES = """
## Templates

A verdict here is on the template alone. Its project may have rewritten it, and vLLM may be unable
to load the model that it is named after. An empty cell means that the template has no form for that
part, so it was not tried.
"""
COLUMNS = ("answer", "reasoning", "call", "two calls")
LEAST_EXACT = 0.95


def models_of(report_for: Callable[[str], Report]) -> Iterator[str]:
    """`report_for` takes a template's name."""
    import vllm

    architectures = vllm.ModelRegistry.get_supported_archs()
    yield f"\n## Models\n\nThe verdicts are for vLLM {vllm.__version__}.\n"
    yield "| Model | Verdict | Architecture | Its template, below |\n|---|---|---|---|"
    for model in MODELS:
        report = report_for(f"trl/{model.template}")
        verdict = model.verdict(report, architectures)
        yield f"| {model.repository} | {verdict} | {model.architecture} | {report.name} |"


def results_of(reports: list[Report]) -> Iterator[str]:
    counts = Counter(report.verdict for report in reports)
    yield TEMPLATES
    yield (
        f"Of {len(reports)} distinct templates, {counts['exact']} are exact, {counts['refused']}"
        f" are refused in some part, and {counts['wrong']} are wrong.\n"
    )
    yield "| Not exact | Fails at | Cause |\n|---|---|---|"
    for report in reports:
        failed = [(what, o) for what, o in report.outcomes.items() if o.verdict != "exact"]
        for what, outcome in failed[:1]:
            cause = re.sub(r"(as malformed|;).*", lambda cut: cut[1].strip(";"), outcome.cause)
            yield f"| {report.name} | {what} | {cause.replace('|', ' ')} |"
    yield (
        "\n| Template | Answer | Reasoning | Call | Two calls | Calls read by |"
        + "\n|"
        + "---|" * 6
    )
    for report in reports:
        cells = [report.outcomes[c].verdict if c in report.outcomes else "" for c in COLUMNS]
        yield f"| {' | '.join([report.name, *cells, report.reader])} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m census", description=__doc__)
    parser.add_argument("only", nargs="?", help="a pattern of names to try; the page is then left")
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    parser.add_argument("--cache", type=Path, default=ROOT / ".venv/census")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    templates = sources.templates(given.cache)
    by_source: dict[str, Report] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, source) in enumerate(templates.items()):
            if re.search(given.only or "", name) and source not in by_source:
                report = by_source[source] = report_on(name, source, Path(scratch, str(number)))
                for what, outcome in report.outcomes.items():
                    if outcome.verdict != "exact":
                        print(f"{outcome.verdict}: {name}, {what}: {outcome.cause}")
    reports = list(by_source.values())
    print(dict(counts := Counter(report.verdict for report in reports)))
    if not given.only:
        models = models_of(lambda name: by_source[templates[name]])
        page = HEADING + "\n".join([*models, *results_of(reports)]) + "\n"
        if given.check and page != PAGE.read_text("utf-8"):
            sys.exit(f"{PAGE} is out of date; run `make census`")
        PAGE.write_text(page, "utf-8")
    if counts["wrong"] or counts["exact"] < LEAST_EXACT * len(reports):
        sys.exit(1)


if __name__ == "__main__":
    main()
