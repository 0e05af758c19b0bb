import pytest

from census.models import KnownModel
from census.trials import Outcome, Report


@pytest.mark.parametrize(
    ("template", "architectures", "verdict"),
    [
        ("exact", ["Own"], "right"),
        ("exact", ["Other"], "not in vLLM"),
        ("refused", ["Own"], "refused"),
    ],
)
def test_a_model_is_right_only_with_an_exact_template_and_its_architecture(
    template, architectures, verdict
):
    report = Report("trl/own", {"answer": Outcome(template)})
    assert KnownModel("org/own", "own", "Own").verdict(report, architectures) == verdict
