"""The manual's command lines are those of the CLI."""

import re

import pytest

from tests.docs.cli_reference import CLI, FILE, flags, leaves, render
from tests.docs.manual import PAGES, ROOT, Page

# Where a shell starts a command: not in `from fanline import`, or `kubectl -n fanline`.
CALL = re.compile(
    r"(?:^|[;&|(]|\b[A-Z_]+=\S+|\bexec \w+) *(?:\S*bin/)?fanline +([^#|&;>)\n]+)", re.M
)
OPTION = re.compile(r"(?<!\S)--?[a-z][a-z-]*")
DOCKERS = {"--build-arg", "--scale"}


def calls(page):
    scripts = [*page.spans, *page.blocks("sh")]
    for block in page.blocks("console", "text", ""):
        typed = re.findall(r"^\$ ((?:.*[\\|]\n)*.*)", block, re.M)
        scripts += typed or [block]
    found = [call for script in scripts for call in CALL.findall(script.replace("\\\n", ""))]
    # Prose often leaves out the program's name, as in `audit --repair`.
    short = [span for span in page.spans if span.partition(" ")[0] in CLI.commands]
    return found + [span for span in short if OPTION.search(span)]


def faults(call):
    command, words = CLI, call.split()
    while hasattr(command, "commands") and words and re.match("[a-z]", words[0]):
        if words[0] not in command.commands:
            return [f"{call}: there is no command {words[0]}"]
        command = command.commands[words.pop(0)]
    taken = flags(command) | {"--help"}
    if hasattr(command, "commands") and words[:1] and words[0].isupper():  # `import KIND FILE`
        taken = taken.union(*map(flags, leaves(command).values()))
    return [f"{call}: there is no {flag}" for flag in OPTION.findall(call) if flag not in taken]


def test_the_reference_is_current():
    current = FILE.read_text(encoding="utf-8") == render()
    assert current, "Run `python -m tests.docs.cli_reference`."


def test_every_command_line_exists():
    found = [(page.name, call) for page in PAGES for call in calls(page)]
    assert len(found) > 100
    assert [(name, fault) for name, call in found for fault in faults(call)] == []


def test_every_option_that_is_named_alone_exists():
    scripts = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("tests/**/__main__.py")]
    known = {"--help", *DOCKERS, *flags(CLI)}.union(
        *map(flags, leaves(CLI).values()),
        *(re.findall(r'"(--[a-z-]+)"', file.read_text()) for file in scripts),
    )
    alone = [
        (page.name, span) for page in PAGES for span in page.spans if re.match("(… )?--", span)
    ]
    assert [(name, span) for name, span in alone if set(OPTION.findall(span)) - known] == []


@pytest.mark.parametrize(
    "text",
    [
        "`fanline dlq resend`",
        "`audit --mend`",
        "```sh\nfanline migrate && FANLINE_APP=a.py fanline upp\n```",
        "```sh\nfanline rewind a \\\n  --sinse 1h\n```",
        "```console\n$ cat a |\n  fanline import posts - --yes\n```",
    ],
)
def test_a_wrong_command_line_is_found(text):
    assert len([fault for call in calls(Page("wrong.md", text)) for fault in faults(call)]) == 1
