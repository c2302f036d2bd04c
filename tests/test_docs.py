"""The docs' examples run, their links lead somewhere, and their tables agree with the code."""

import ast
import contextlib
import re
import shlex
import subprocess
import sys
from importlib.metadata import packages_distributions, requires

import pytest
import typer
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tprank
from docs.update_tables import current_pages
from tests.support import ROOT
from tprank.cli import app
from tprank.protocol.requests import Parameters
from tprank.settings import Settings

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@every_page
def test_every_link_leads_to_a_file_and_to_one_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchors(target).count(anchor) != 1):
            broken.append(link)
    assert broken == []


def test_the_index_links_to_every_page():
    linked = {DOCS / name for name in re.findall(r"\]\(([^)#]+)", prose(DOCS / "README.md"))}
    assert set(DOCS.rglob("*.md")) - linked == {DOCS / "README.md"}


@pytest.mark.parametrize("page", sorted((DOCS / "design").glob("*.md")), ids=lambda page: page.name)
def test_the_source_files_that_a_design_page_names_exist(page):
    folders = [ROOT, ROOT / "tprank", ROOT / "tprank/kernels"]
    paths = re.findall(r"`(\w+/[\w/]*(?:\.\w+)?)`", prose(page))
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


def test_the_tables_of_options_and_parameters_are_current():
    for page, text in current_pages().items():
        assert page.read_text() == text, "run python docs/update_tables.py"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_each_of_a_commands_own_options(name):
    pages = ["batch.md", "batch-input.md"] if name == "batch" else ["commands.md"]
    documented = {flag for page in pages for flag in re.findall(r"--[a-z-]+", prose(DOCS / "reference" / page))}
    generated = Settings.model_fields | Parameters.model_fields
    options = [one for one in COMMANDS[name].params if one.param_type_name == "option" and one.name not in generated]
    assert [one.opts for one in options if not documented & {*one.opts, *one.secondary_opts}] == []


def test_the_command_line_accepts_the_guides_commands():
    shown = set()
    for page in sorted((DOCS / "guide").glob("*.md")):
        script = "".join(code_blocks(page.read_text(), "sh")).replace("\\\n", "").replace("$job", "1234")
        for line in re.findall(r"^ *tprank (.*)", script, re.MULTILINE):
            name, *arguments = [word for word in shlex.split(line, comments=True) if word != "&"]
            COMMANDS[name].make_context(name, arguments)  # raises on a flag or a value that it doesn't take
            shown.add(name)
    assert shown == set(COMMANDS) - {"demo"}


@pytest.fixture
def run_example(smollm_server, monkeypatch, capsys):
    """Run the Python under a page's heading against the shared server, and return what it prints."""

    def serve(model, **options):
        Settings.from_options(model, **options)
        return contextlib.nullcontext(smollm_server)

    monkeypatch.setattr(tprank, "serve", serve)
    monkeypatch.setenv("TPRANK_CONNECT", str(smollm_server.endpoint_file))
    monkeypatch.setenv("OPENAI_BASE_URL", smollm_server.base_url)
    monkeypatch.setenv("OPENAI_API_KEY", smollm_server.api_key)

    def run(page, *headings):
        sections = dict(re.findall(r"^#+ ([^\n]*)\n(.*?)(?=^## |\Z)", page.read_text(), re.MULTILINE | re.DOTALL))
        names = {}
        for heading in headings:
            (program,) = code_blocks(sections[heading], "python")
            exec(program, names)
        names["client"].close()
        return capsys.readouterr().out

    return run


def chat(client, content, max_tokens):
    return client.chat([{"role": "user", "content": content}], max_tokens=max_tokens).text


@pytest.mark.parametrize(
    ("heading", "printed"),
    [
        ("Generate", r" Paris.*\n.+ (stop|length) \d+\n"),
        ("Send many prompts", r" Madrid.*\n Tokyo.*\n Athens.*\n"),
        ("Reproduce an answer", r"True True\n"),
        ("Get JSON", r"City\(name=.*, coastal=(True|False)\)\n (yes|no)\n"),
        ("Call tools", r"weather \{'city': '(Cork|Oslo)'\}\n"),
        ("Score and classify", r"-\d\.\d+\n\{'positive': 0\.\d+, 'negative': 0\.\d+\}\n"),
        ("Handle errors", r"temperature\n"),
    ],
)
def test_an_example_of_the_python_guide_prints_its_answer(heading, printed, run_example):
    assert re.fullmatch(printed, run_example(DOCS / "guide/python.md", "Connect", heading), re.DOTALL)


def test_the_examples_of_streams_print_whole_answers(run_example, smollm):
    assert run_example(ROOT / "README.md", "tprank") == chat(smollm, "Why is the sky blue?", 64)
    assert run_example(DOCS / "guide/python.md", "Connect", "Stream") == chat(smollm, "Tell me a story.", 24)
    assert run_example(DOCS / "guide/openai.md", "Send a request") == chat(smollm, "Hi!", 32)


def test_the_example_of_asyncio_prints_the_blocking_clients_answers(run_example, smollm):
    sums, story = run_example(DOCS / "guide/python.md", "Connect", "Use asyncio").split("\n", 1)
    assert ast.literal_eval(sums) == [smollm.generate(f"{n} + {n} =", max_tokens=4).text for n in range(4)]
    assert story == smollm.generate("Once upon a time", max_tokens=16).text


def test_the_example_that_starts_a_server_prints_its_answer(run_example, smollm):
    printed = run_example(DOCS / "guide/python.md", "Connect", "Start a server from your program")
    assert printed == smollm.generate("Once upon a time", max_tokens=32).text + "\n"


def test_the_command_line_needs_only_what_a_client_is_told_to_install():
    page = (DOCS / "reference/installation.md").read_text()
    (named,) = re.findall(r"^pip install (msgpack.*?) +#", page, re.MULTILINE)
    program = "import sys; old = set(sys.modules); from tprank.cli import app; print(*set(sys.modules) - old)"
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
