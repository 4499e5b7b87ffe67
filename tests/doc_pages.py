"""Finds the commands, the code and the links in the project's Markdown."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("api", "bench", "cmake", "docs", "examples", "include", "packaging", "python", "scripts", "src", "tests")
PAGES = sorted([*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))])
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PROMPT = re.compile(r"^\w*\$ +")
PROGRAM = re.compile(r"outboard|make|python3?|pytest|pip|cc|(\.ci|\.deps|\.|bench|build|scripts)/\S+")
OTHERS_PROGRAM = re.compile(r"apt|docker|kubectl|openssl|podman|source|systemctl|umask|cat")


@dataclass(frozen=True)
class Command:
    page: str
    text: str
    is_in_block: bool  # one in a sentence may have words left out

    def steps(self):
        """The words of each simple command, without `sudo` and variables."""
        for step in re.split(r"&&|;|\|", re.sub(r"^\(|\)$", "", re.sub(r"\$\(.*?\)", "", self.text))):
            yield shlex.split(re.sub(r"^ *(sudo (-Hu \w+ )?|[A-Z_]+=\S+ +)*", "", step), comments=True)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language=""):
    return [text for _, marked, text in FENCED.findall(page.read_text()) if marked == language]


def prose(page):
    return FENCED.sub("", page.read_text())


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def is_command(line):
    first = re.match(r"\(?(?:sudo (?:-Hu \w+ )?|[A-Z_]+=\S+ +)*(\S*)( \w+:)?", line)
    return not first[2] and bool(PROGRAM.fullmatch(first[1]) or OTHERS_PROGRAM.fullmatch(first[1]))


def commands(page):
    lines = [line for block in blocks(page) for line in block.splitlines()]
    for line in lines + re.findall(r"^ {4,}(\S.*)$", prose(page), re.MULTILINE):
        if PROMPT.match(line) or is_command(line):
            yield Command(name_of(page), PROMPT.sub("", line), is_in_block=True)
    yield from (Command(name_of(page), span, is_in_block=False) for span in spans(page) if is_command(span))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
