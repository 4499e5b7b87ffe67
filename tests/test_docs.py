"""All that the docs name exists, and what they derive from other files is current. test_docs_run.py runs them."""

import re
import runpy
import shutil
import subprocess
import sys

import doc_pages
import pytest
from doc_pages import FOLDERS, PAGES, ROOT, name_of

pytestmark = pytest.mark.usefixtures("plain_test_driver")
PATH = re.compile(rf"({'|'.join(FOLDERS)}|build|\.ci)/[\w./*-]*")
NAME = re.compile(r"--[a-z][a-z0-9-]*[a-z0-9](?![\w*-])|\b(?:OUTBOARD|OB|ob)_[A-Za-z0-9_]*[A-Za-z0-9](?![\w*.])")
PLACEHOLDER = re.compile(r".*NAME|OUTBOARD_LAINES")


@pytest.fixture(scope="module")
def sources():
    paths = [
        ROOT / "Makefile",
        ROOT / "CMakeLists.txt",
        *(each for name in FOLDERS for each in (ROOT / name).rglob("*")),
    ]
    paths = [each for each in paths if each.is_file() and each.suffix not in (".md", ".pyc", ".svg")]
    return {each: each.read_text(errors="replace") for each in paths}


@pytest.fixture(scope="module")
def flags(build_dir):
    """Of each command, by its words."""
    found = runpy.run_path(ROOT / "packaging/manual.py")["read_commands"]([build_dir / "bin/outboard"])
    return {each.words: {flag for flag, _, _ in each.options} | {"--help", "--version"} for each in found}


def exists(path, build_dir):
    start, rest = (build_dir, path.removeprefix("build/")) if path.startswith("build/") else (ROOT, path)
    return not rest or any(start.glob(rest.rstrip("/")))


def unknown_to_outboard(words, flags):
    own = words[: words.index("--")] if "--" in words else words
    command = max((each for each in flags if tuple(own[: len(each)]) == each), key=len)
    if not command and own and re.fullmatch("[a-z]+", own[0]):
        yield own[0]
    known = set().union(*(each for name, each in flags.items() if name[: len(command)] == command))
    yield from (word for word in own if re.fullmatch(r"--[a-z-]+", word) and word not in known)


def unknown_to_make(words):
    makefile = (ROOT / "Makefile").read_text()
    targets = " ".join(re.findall(r"^([a-z][a-z -]*):", makefile, re.MULTILINE)).split()
    for name, is_variable, _ in (word.partition("=") for word in words):
        if f"$({name})" not in makefile if is_variable else name not in targets:
            yield name


def unknown_to_a_benchmark(script, words, sources):
    """Its options may come from a module that it imports, and workloads and jobs from their files."""
    text = sources.get(script, "")
    text += "".join(sources.get(ROOT / f"bench/{name}.py", "") for name in re.findall(r"from (\w+) import", text))
    workloads = set(runpy.run_path(ROOT / "bench/workloads.py")["WORKLOADS"])
    jobs = re.findall(r"^@job\ndef (\w+)", (ROOT / "bench/everyday_jobs.py").read_text(), re.M)
    workloads |= {job.replace("_", "-") for job in jobs}
    yield from [] if script in sources else [script.name]
    named = (word for word in words if re.fullmatch(r"[a-z]*-[a-z-]+", word))
    yield from (word for word in named if f'"{word}"' not in text and word not in workloads)


def unknown_in(words, flags, sources, build_dir):
    yield from (word for word in words if PATH.fullmatch(word) and not exists(word, build_dir))
    program, *rest = words[1:] if words[0] == "python3" and words[1:] else words
    if program == "outboard":
        yield from unknown_to_outboard(rest, flags)
    elif program == "make":
        yield from unknown_to_make(rest)
    elif re.fullmatch(r"bench/.*\.py", program):
        yield from unknown_to_a_benchmark(ROOT / program, rest, sources)
    elif program == "-m" and rest[0].startswith("store."):
        yield from unknown_to_a_benchmark(ROOT / f"bench/{rest[0].replace('.', '/')}.py", rest[1:], sources)


def test_each_commands_flags_targets_and_files_exist(flags, sources, build_dir):
    steps = [(each, words) for page in PAGES for each in doc_pages.commands(page) for words in each.steps()]
    assert len(steps) > 100
    assert [(each, word) for each, words in steps for word in unknown_in(words, flags, sources, build_dir)] == []


@pytest.mark.parametrize(
    "text",
    [
        "outboard sevre",
        "gpu$ sudo -Hu outboard outboard store ls --listen x",
        "make all && make tset",
        "make install PERFIX=/opt",
        "python3 bench/run.py --rtt 1",
        "python3 bench/run.py gpt-trian",
        "python3 -m store.contrast",
        "A=1 python3 -m pytest tests/missing",
        "outboard run -- build/bin/missing",
    ],
)
def test_a_mistake_in_a_command_is_found(text, flags, sources, build_dir):
    command = doc_pages.Command("", doc_pages.PROMPT.sub("", text), is_in_block=True)
    assert doc_pages.is_command(command.text)
    assert [word for words in command.steps() for word in unknown_in(words, flags, sources, build_dir)]


def test_each_file_flag_variable_and_function_that_is_named_exists(flags, sources, build_dir):
    own_flags = set().union(*flags.values())
    known = own_flags | {"OUTBOARD" + flag[1:].upper().replace("-", "_") for flag in own_flags}
    known |= {name for text in sources.values() for name in re.findall(r"--[a-z0-9-]+|\w+", text)}
    unknown = []
    for page in PAGES:
        spans = doc_pages.spans(page)
        code = [span for span in spans if " " not in span or span.startswith("-")] + doc_pages.blocks(page, "c")
        names = [name for name in NAME.findall("\n".join(code)) if not PLACEHOLDER.fullmatch(name)]
        gone = {"OUTBOARD_IGNORE_HOST_POINTERS"} if page.name == "CHANGELOG.md" else set()
        unknown += [(name_of(page), name) for name in names if name not in known | gone]
        unknown += [(name_of(page), span) for span in spans if PATH.fullmatch(span) and not exists(span, build_dir)]
    assert unknown == []


def test_each_flag_is_documented(flags):
    named = {name for page in PAGES for name in NAME.findall(page.read_text())}
    assert set().union(*flags.values()) - named == set()


def test_each_link_leads_somewhere_and_each_page_is_linked():
    broken, reached = [], {ROOT / "README.md"}
    for page in PAGES:
        for link in doc_pages.links(page):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            reached |= {target} - {page}
            if not target.exists() or (anchor and anchor not in doc_pages.anchors(target)):
                broken.append((name_of(page), link))
    assert (broken, set(PAGES) - reached) == ([], set())


def test_each_page_that_the_code_cites_exists(sources):
    """Stored samples cite the pages of their own release."""
    cited = {
        (name_of(path), page)
        for path, text in sources.items()
        for page in re.findall(r"\bdocs/[\w/-]+\.md", text)
        if "samples" not in name_of(path)
    }
    assert cited and [each for each in cited if not (ROOT / each[1]).exists()] == []


def test_the_contributors_example_is_the_real_code(sources):
    lines = [line.strip() for block in doc_pages.blocks(ROOT / "CONTRIBUTING.md", "c") for line in block.splitlines()]
    code = "".join(text for path, text in sources.items() if path.suffix == ".c")
    assert lines and [line for line in lines if line not in code and line != "/* ... */"] == []


def test_the_readmes_figures_are_those_of_the_benchmark():
    rows = [re.findall(r"(?<=\| )[\d.]+(?= \|)", line) for line in (ROOT / "README.md").read_text().splitlines()]
    measured = [
        re.findall(r"\*\*([\d.]+)\*\*", line) for line in (ROOT / "docs/use/performance.md").read_text().split("\n")
    ]
    assert any(rows) and [row for row in rows if row and row not in measured] == []


def test_the_table_of_functions_is_current(tmp_path):
    page = shutil.copytree(ROOT / "docs", tmp_path / "docs") / "reference/functions.md"
    subprocess.run([sys.executable, "-B", "-m", "generator.cuda_docs", page], cwd=ROOT / "api", check=True)
    assert page.read_text() == (ROOT / "docs/reference/functions.md").read_text(), "run make docs"
