"""Every command that a page offers is run, and gives the rows of the table above it."""

import json
import shlex

import pytest
import tiny
from page import BASELINE, PROMPT, assert_offers_are_true, figures, in_python, pair, shown, texts

import pathalg as pa
from pathalg.search import beam

pytestmark = pytest.mark.xdist_group("page")

RUNS = {
    "several changes": lambda: pa.trace(tiny.model("gpt2"), PROMPT, 5, 1, [3, 8, 5, 9, 1, 7]),
    "unequal": lambda: pa.trace(tiny.model("qwen3/narrow"), PROMPT, 5, 1, [3, 7, 5, 5, 9, 4, 7]),
    "mixed rows": lambda: pa.trace(tiny.model("gpt2"), [[3, 7, 2], PROMPT], [5, 6], 1, [[3, 8, 2], BASELINE]),
    "no baseline": lambda: pa.trace(tiny.model("gpt2"), PROMPT, 5, rule="frozen"),
}


@pytest.mark.parametrize(
    ("question", "options"),
    [
        ("several changes", {"groups": 4}),
        ("unequal", {"positions": True, "names": {"mine": "1._@4,0.0@5", "early": "m0.3,m0.4"}}),
        ("mixed rows", {"split": "m1", "groups": 3}),
        ("no baseline", {"paths": ["through m0", "through 1.1"]}),
    ],
)
def test_in_python(visit, question, options):
    run = RUNS[question]()
    page = visit(pa.report(run, top=6, **options).html)
    kinds = assert_offers_are_true(page, in_python(run, paths=options.get("paths")))
    assert kinds["nodes"] > 2
    assert (kinds["explanation"], kinds["ranking"] > 5) == (run.has_baseline, run.has_baseline)


def test_where_the_search_follows_only_a_beam(visit, monkeypatch):
    for name, value in {"TOO_MANY": (0, 0), "BY_BOUND": (1, 0), "BY_PATH": (2, 0), "PREFIXES": 16}.items():
        monkeypatch.setattr(beam, name, value)
    run = RUNS["several changes"]()
    page = visit(pa.report(run, top=3, groups=2).html, address="#route=0")
    assert texts(page, "#set-paths .path")
    assert assert_offers_are_true(page, in_python(run))["ranking"] > 3


def test_in_the_shell(visit, cli, tmp_path):
    def answer(command):
        status, printed, errors = cli(*shlex.split(command)[1:], "--json")
        assert status == 0, errors
        return json.loads(printed)

    (tmp_path / "my rows.csv").write_text("prompt,baseline,it's\nA B C A,D B C A,B\nE C D F C,E G H F C,D\n")
    asked = ["--data", "my rows.csv", "--column", "target=it's", "--name", "the copiers=1._", "--check"]
    assert cli("report", "induction", *asked, "--top", "3")[0] == 0
    kinds = assert_offers_are_true(visit((tmp_path / "report.html").read_text("utf-8")), answer)
    assert set(kinds) == {"explanation", "ranking", "nodes", "sum"}


def test_an_arrows_pattern_adds_up_to_the_figure_that_is_given_for_it(visit):
    """These groups alternate, so a path can take one arrow twice."""
    page, repeated = visit(pa.report(pair(), top=3, names={"heads": "head", "MLPs": "mlp"}).html), 0
    for arrow in page.locator("#stage .edge").all():
        arrow.press("Enter")
        total = pa.evaluate(pair(), texts(page, ".copyable.pattern code")[0])
        if "more than once" in (words := page.inner_text("#detail")):
            repeated += 1
            assert f"gives {total:+.4f}".replace("-", "−") in words
        else:
            assert figures(page, "#detail .figure") == shown([total])
        assert texts(page, "#set-paths .path")
    assert 0 < repeated < page.locator("#stage .edge").count()
