"""Selection rules, search spaces, uncertainty and tables, without training."""

import numpy as np
import pytest

from tcri_lightning.errors import UserError
from tcri_lightning.experiments import rules, tables, uncertainty
from tcri_lightning.experiments.findings import conclusion
from tcri_lightning.experiments.rules import Candidate
from tcri_lightning.experiments.spaces import draw, read_spaces

SPURIOUS = Candidate("spurious", 0.10, 0.20, False, 1.0, False, left_out=0.4)
EVEN = Candidate("even", 0.15, 0.16, False, 0.9, False, left_out=0.2)
LEANING = Candidate("leaning", 0.22, 0.23, True, 0.6, False, left_out=0.3)
CAUSAL = Candidate("causal", 0.25, 0.26, True, 0.5, True)
CONSTANT = Candidate("constant", 0.50, 0.50, True, 0.01, True)
ALL = [SPURIOUS, EVEN, LEANING, CAUSAL, CONSTANT]


def test_each_rule():
    picks = {name: rule(ALL).name for name, rule in rules.BLIND.items()}
    assert picks == {
        "mean": "spurious",
        "worst": "even",
        "leave_one_out": "even",
        "invariance": "causal",
    }
    pick = rules.oracle(ALL, {c.name: c.name != "leaning" for c in ALL})
    assert pick.name == "leaning" and "ORACLE" in pick.reason


def test_without_a_known_signal_the_gap_decides():
    assert rules.invariance([c._replace(separated=None) for c in ALL]).name == "leaning"


def test_a_constant_does_not_pass_and_the_fallback_is_stated():
    pick = rules.invariance([SPURIOUS, EVEN, CONSTANT])
    assert pick.name == "even" and "fallback" in pick.reason


def test_draws_are_seeded_in_range_and_start_from_the_defaults():
    space = {
        "lr": {"log": ["1e-4", 1]},
        "a": {"uniform": [2, 3]},
        "b": {"choice": ["x", "y"]},
        "c": 5,
    }
    assert draw(space, 0, 0) == {"c": 5}
    drawn = [draw(space, 0, number) for number in range(1, 200)]
    assert drawn[0] == draw(space, 0, 1) != draw(space, 1, 1)
    assert 0.004 < np.median([d["lr"] for d in drawn]) < 0.025
    assert all(2 <= d["a"] <= 3 and d["c"] == 5 for d in drawn) and {d["b"] for d in drawn} == {
        "x",
        "y",
    }


@pytest.mark.parametrize(
    "text", ["", "IRM: 3", "IRM: {lr: {log: [0, 1]}}", "IRM: {lr: {normal: [0, 1]}}"]
)
def test_a_bad_space_is_refused(text, tmp_path):
    (tmp_path / "spaces.yaml").write_text(text)
    with pytest.raises(UserError, match="not a file of search spaces"):
        read_spaces(tmp_path / "spaces.yaml")


def test_errors_over_seeds_and_rows():
    rows = np.arange(100) % 2
    runs = [{"a": rows + shift, "b": 3.0 * rows} for shift in (0.0, 0.2)]
    expected = {"value": 0.6, "seeds": 0.1, "rows": 0.5 / 99**0.5}
    expected["error"] = np.hypot(0.1, expected["rows"])
    assert uncertainty.in_env(runs, "a") == pytest.approx(expected)
    assert uncertainty.mean(runs)["value"] == pytest.approx(1.05)
    assert [uncertainty.worst(runs, higher)["value"] for higher in (True, False)] == pytest.approx(
        [0.6, 1.5]
    )


def test_a_small_steady_gain_counts_and_luck_does_not():
    rng = np.random.default_rng(0)
    base = [{"a": rng.normal(5, 1, 400)} for _ in range(3)]
    steady = [{"a": run["a"] - rng.normal(0.02, 0.01, 400)} for run in base]
    lucky = [{"a": rng.normal(4.98, 1, 400)} for _ in range(3)]
    for kind in ("mean", "worst"):
        gains = [uncertainty.gain(runs, base, kind, higher=False) for runs in (steady, lucky)]
        assert [uncertainty.beyond_noise(gain, 2, 3) for gain in gains] == [True, False]


def test_names_are_escaped_for_each_format():
    rows = [["method", "a|b_c", "50% & <i>\\x"], ["ERM", "1 ± 2", "3"]]
    assert r"| a\|b\_c | 50% &amp; &lt;i>\\x |" in tables.as_markdown("", rows)
    latex = tables.as_latex("", rows)
    assert r"a\textbar{}b\_c & 50\% \& \textless{}i\textgreater{}\textbackslash{}x \\" in latex


@pytest.mark.parametrize(("gain", "said"), [(7.2, "too few seeds"), (0.3, "Nothing beats ERM")])
def test_a_large_gain_on_few_seeds_is_not_called_nothing(gain, said):
    found = {"gain_over_erm": {"mean": {"value": gain, "error": 0.23}}, "beats_erm": []}
    assert said in conclusion({"ERM": {}, "TCRI": found}, "test")
