"""The pages that list settings, routes and names say what the code has, and no more."""

import importlib.util
import os
import pkgutil
import re
from pathlib import Path

import pytest

import fanline
import fanline.testing
from fanline.settings import EnvironmentSettings, Settings
from fanline.web.app import create_app
from tests.docs.manual import PAGES, ROOT, page

SETTINGS = {
    cells[0].strip("`"): cells[1:]
    for _, cells in page("docs/reference/settings.md").rows("Setting")
}
VARIABLE = re.compile(r"FANLINE_[A-Z_]*[A-Z]\b")


@pytest.fixture(scope="module")
def fields():
    """Each variable's class and field."""
    for module in pkgutil.walk_packages(fanline.__path__, "fanline."):
        if "Settings):" in Path(importlib.util.find_spec(module.name).origin).read_text():
            importlib.import_module(module.name)
    groups = [EnvironmentSettings]
    for group in groups:
        groups += group.__subclasses__()
    ours = [group for group in groups if group.__module__.startswith("fanline.")]
    return {f"FANLINE_{name.upper()}": (g, name) for g in ours for name in g.model_fields}


def test_every_setting_is_listed_with_its_meaning(fields):
    assert {name for name, (_, meaning) in SETTINGS.items() if meaning} == set(fields)


@pytest.mark.parametrize("variable", SETTINGS)
def test_setting_the_listed_default_changes_nothing(variable, fields, monkeypatch, tmp_path):
    """A default in backticks is a value. Any other describes what an unset variable does."""
    monkeypatch.chdir(tmp_path)
    for name in filter(VARIABLE.match, list(os.environ)):
        monkeypatch.delenv(name)
    (group, field), (listed, _) = fields[variable], SETTINGS[variable]
    default = getattr(group.load(), field)
    if listed.startswith("`"):
        monkeypatch.setenv(variable, listed.strip("`"))
        assert getattr(group.load(), field) == default
    else:
        assert default in (None, "", ())


def test_every_variable_that_a_page_names_is_read(fields):
    others = [
        ROOT / "docker-compose.yml",
        *ROOT.glob("tests/**/*.py"),
        *ROOT.glob("benchmarks/*.py"),
    ]
    known = set(fields).union(*(VARIABLE.findall(file.read_text()) for file in others))
    named = {(each.name, name) for each in PAGES for name in VARIABLE.findall(each.text)}
    assert {(where, name) for where, name in named if name not in known} == set()


def routes_in(cell, base):
    """Spells out a cell like "`PUT`, `DELETE /a/{id}/b`, `/c`", where /c stands in for /b."""
    routes, waiting, methods, last = [], [], [], ""
    for span in re.findall("`(.+?)`", cell):
        method, path = re.match(r"([A-Z]*) ?([^?]*)", span).groups()
        if method:
            waiting.append(method)
        elif path.split("/")[1] != last.split("/")[1]:
            path = last.rsplit("/", path.count("/"))[0] + path
        if path:
            methods, waiting, last = waiting or methods, [], path
            routes += [(each, base + path) for each in methods]
    return routes + [(method, base) for method in waiting]


def test_the_routes_are_those_of_the_openapi_document():
    def shapes(routes):
        return {(method.upper(), re.sub(r"\{\w+\}", "{}", path)) for method, path in routes}

    listed = [
        route
        for name in ("docs/post-service/http.md", "docs/reference/admin-api.md")
        for heading, cells in page(name).rows("Route")
        for route in routes_in(cells[0], "/retry/dead-letters" * (heading == "Dead letters"))
    ]
    paths = create_app(Settings.model_construct()).openapi()["paths"]
    assert shapes(listed) == shapes((method, path) for path in paths for method in paths[path])


def test_the_library_page_has_every_public_name():
    words = set(re.findall(r"\w+", " ".join(page("docs/reference/library.md").spans)))
    assert {*fanline.__all__, *fanline.testing.__all__} - words == set()


def test_every_name_in_the_library_pages_tables_is_public():
    library = page("docs/reference/library.md")
    for module, columns in (fanline, ["call", "raise", "rule"]), (fanline.testing, ["name"]):
        cells = " ".join(cells[0] for column in columns for _, cells in library.rows(column))
        names = set(re.findall(r"(?:^| )`(?:await )?(\w+)", cells))
        assert names
        assert names <= set(module.__all__)
