"""The manual's examples run, its links resolve, and its generated pages are current."""

import re
import subprocess
import sys

import numpy as np
import pytest

from stratagem.agent import Adjustments, Settings, parse_mission
from stratagem.agent.advisor import parse_rules
from stratagem.cli.main import main
from tests.support.environment import PROJECT_ROOT

PAGES = [PROJECT_ROOT / "README.md", PROJECT_ROOT / "CHANGELOG.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(language):
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def find_anchors(page):
    """Return the fragment identifiers that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parse_documented_missions():
    return [parse_mission(text) for text in find_code_blocks("yaml")]


def test_every_mission_with_goals_has_an_optimal_plan(agent):
    plans = [agent.plan(mission) for mission in parse_documented_missions() if not mission.rewards]
    assert plans
    assert all(plan.optimal and plan.value.mean > 0 for plan in plans)


def test_every_mission_with_rewards_has_a_plan_as_good_as_idling(agent):
    missions = [mission for mission in parse_documented_missions() if mission.rewards]
    assert missions
    for mission in missions:
        idle_plan = agent.evaluate(mission, [{}] * mission.step_count)
        assert agent.plan(mission, Settings(evaluations=100)).value.mean >= idle_plan.value.mean - 1e-9


def test_tutorial_commands_print_the_shown_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mission_text = next(text for text in find_code_blocks("yaml") if text.startswith("name: leak"))
    (tmp_path / "leak.yaml").write_text(mission_text)
    (tmp_path / "day1.jsonl").write_text(*find_code_blocks("json lines"))
    transcripts = "".join(find_code_blocks("console")).split("$ stratagem ")[1:]
    assert len(transcripts) == 6
    for command, *expected_lines in map(str.splitlines, transcripts):
        assert main(command.split()) == 0
        assert set(expected_lines) <= set(capsys.readouterr().out.splitlines()), command


def test_advisor_rules_are_valid():
    assert [len(parse_rules(text).soft) for text in find_code_blocks("yaml rules")] == [5]


def test_network_mission_has_an_optimal_plan(agent, shared):
    (text,) = find_code_blocks("yaml static")
    adjustments = Adjustments(network=(shared / "networks/bif/alarm.bif").read_bytes())
    assert agent.plan(parse_mission(text, adjustments=adjustments)).optimal


def test_python_examples_run(capsys):
    for code in find_code_blocks("python"):
        exec(code, {})
    assert 0.5 < float(capsys.readouterr().out) <= 1


def run_extension_example(name):
    (code,) = find_code_blocks(f"python {name}")
    namespace = {}
    exec(code, namespace)
    return namespace


def test_example_criterion_penalizes_the_standard_deviation():
    criterion = run_extension_example("criterion")["MeanStdCriterion"]()
    assert criterion.score_moments(np.array([[3.0]]), np.array([[0.5]]), np.ones(1)).tolist() == [2.5]


def test_example_planner_decides_the_run():
    assert run_extension_example("planner")["run"].decision.plan.steps == [{}] * 5


def test_example_run_starts_from_the_solved_policy():
    assert run_extension_example("policy")["run"].decision.policy_source == "saved"


@for_each_page
def test_links_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


@for_each_page
def test_cited_modules_exist(page):
    directories = ("agent", "docs", "services", "simulations", "tests")
    modules = [path.as_posix() for name in directories for path in (PROJECT_ROOT / name).rglob("*.py")]
    cited_paths = re.findall(r"`([\w/]+\.py)`", page.read_text(encoding="utf-8"))
    assert [path for path in cited_paths if not any(module.endswith(f"/{path}") for module in modules)] == []


@pytest.mark.slow
def test_api_reference_is_current():
    generated = subprocess.check_output([sys.executable, PROJECT_ROOT / "docs/generate_api.py"], encoding="utf-8")
    assert (PROJECT_ROOT / "docs/api.md").read_text(encoding="utf-8") == generated
