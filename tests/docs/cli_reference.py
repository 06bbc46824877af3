"""Writes docs/reference/cli.md from the Typer app: `python -m tests.docs.cli_reference`."""

from collections import defaultdict
from enum import Enum

import typer

from tests.docs.manual import ROOT
from tests.support.command_line import loaded_commands

FILE = ROOT / "docs/reference/cli.md"
CLI = loaded_commands()
_USUAL_JSON = "Print the result as JSON."
_INTRODUCTION = """\
# The command line

<!-- Do not edit: `python -m tests.docs.cli_reference` writes this from the commands' help. -->

| Exit code | Means |
|---|---|
| 0 | Success |
| 1 | A check or an operation failed |
| 2 | A wrong call or [setting](settings.md) |

Every command takes `--help`. All but {without_json} take `--json`.
"""


def leaves(command, path=()):
    """Each command that can be run, by its words."""
    if not hasattr(command, "commands"):
        return {path: command}
    found = (leaves(child, (*path, name)) for name, child in command.commands.items())
    return {words: leaf for each in found for words, leaf in each.items()}


def flags(command):
    options = (each for each in command.params if each.param_type_name == "option")
    return {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


def render():
    commands = leaves(CLI)
    plain = [
        f"`{' '.join(words)}`" for words, leaf in commands.items() if "--json" not in flags(leaf)
    ]
    parts = [
        _INTRODUCTION.format(without_json=f"{', '.join(plain[:-1])} and {plain[-1]}"),
        _table(["Alone", "Does"], [[f"`fanline {p.opts[0]}`", p.help] for p in CLI.params]),
    ]
    panels = defaultdict(dict)
    for words, leaf in commands.items():
        panels[CLI.commands[words[0]].rich_help_panel or "Other"][words] = leaf
    for panel, members in panels.items():
        usages = [[_usage(words, leaf), leaf.help] for words, leaf in members.items()]
        parts += [f"## {panel}\n", _table(["Command", "Does"], usages)]
        parts.append(_table(["Of", "Option", "Default", "Meaning"], _option_rows(members)))
    return "\n".join(parts)


def _usage(words, command):
    required = [_name(p) for p in command.params if p.required]
    optional = [
        f"[{_name(p)}]"
        for p in command.params
        if p.param_type_name == "argument" and not p.required
    ]
    return f"`{' '.join(['fanline', *words, *required, *optional])}`"


def _option_rows(commands):
    """An option that several commands of a group share stands once."""
    takers = defaultdict(list)
    for words, command in commands.items():
        for p in command.params:
            if p.help != _USUAL_JSON and (p.help or p.param_type_name == "option"):
                takers[words[0], f"`{_name(p)}`", _default(p), p.help or ""].append(words)
    rows, last = [], None
    for (group, *cells), having in takers.items():
        owner = _owner(group, having, [words for words in commands if words[0] == group])
        rows.append([owner if owner != last else "", *cells])
        last = owner
    return rows


def _owner(group, having, siblings):
    if having == siblings:
        return f"`{group}`"
    lacking = [words for words in siblings if words not in having]
    if len(lacking) < len(having):
        return f"`{group}`, but not " + ", ".join(f"`{words[-1]}`" for words in lacking)
    return ", ".join(f"`{' '.join(words)}`" for words in having)


def _name(parameter):
    if parameter.param_type_name == "argument":
        return (parameter.metavar or parameter.name.upper()) + "..." * (parameter.nargs < 0)
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {_value(parameter)}"


def _value(option):
    kind = option.display_type_rich(ctx=typer.Context(CLI)).strip("<>[]").removeprefix("list[")
    shown = option.metavar or kind
    if "|" in shown:
        return shown
    return {"int": "N", "float": "N", "str": "TEXT"}.get(shown.split()[0], shown.upper())


def _default(parameter):
    default = parameter.default
    if isinstance(default, bool) or default in (None, ""):
        return f"`{parameter.opts[0]}`" if default else ""
    return f"`{default.value if isinstance(default, Enum) else default}`"


def _table(columns, rows):
    def line(cells):
        cells = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells) + "\n"

    return line(columns) + "|---" * len(columns) + "|\n" + "".join(map(line, rows))


if __name__ == "__main__":
    FILE.write_text(render(), encoding="utf-8")
