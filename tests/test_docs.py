"""The docs' examples run, and their links lead somewhere."""

import contextlib
import re
import subprocess
import sys
from importlib.metadata import packages_distributions, requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tprank
from tests.support import ROOT, SMOLLM
from tprank.protocol.requests import Parameters
from tprank.settings import Settings

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "program",
    re.findall(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.DOTALL),
    ids=["blocking", "asyncio"],
)
def test_the_client_examples_run(program, tiny_model, tmp_path):
    run = subprocess.run(
        [sys.executable, "-c", program.replace(SMOLLM, str(tiny_model))], capture_output=True, cwd=tmp_path
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.strip()


def test_the_example_of_structured_output_runs(smollm_server, monkeypatch, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/structured-output.md").read_text(), re.DOTALL)
    monkeypatch.setattr(tprank, "serve", lambda _: contextlib.nullcontext(smollm_server))
    exec(program, {})
    assert re.fullmatch(r"\{'name': .*\}\n (yes|no)\n", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_option_and_parameter_is_documented():
    serving, client = ((ROOT / "docs" / name).read_text() for name in ("serving.md", "client.md"))
    options = [name.replace("_", "-") for name in Settings.model_fields if name != "model"]
    assert [name for name in options if not re.search(f"`--(no-)?{name}", serving)] == []
    assert [name for name in Parameters.model_fields if f"`{name}" not in client] == []


def test_the_command_line_needs_only_what_a_client_is_told_to_install():
    (named,) = re.findall(r"^pip install (msgpack.*?) +#", (ROOT / "docs/cluster.md").read_text(), re.MULTILINE)
    program = "import sys; old = set(sys.modules); import tprank.cli; print(*set(sys.modules) - old)"
    loaded = {
        name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", program], text=True).split()
    }
    distributions = {
        canonicalize_name(each) for name, found in packages_distributions().items() if name in loaded for each in found
    }
    allowed, waiting = {"tprank"}, named.split()
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in allowed:
            allowed.add(name)
            needs = map(Requirement, requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    assert "typer" in distributions
    assert distributions <= allowed
