import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fanline.app import load_consumers
from fanline.errors import UsageError

BILLING = """
from fanline import Consumer
billing = Consumer("billing")
billing.external("order.paid")(lambda event: None)
"""
LOAD = """
import sys
from fanline.app import load_consumers
print(*load_consumers(sys.argv[1:]))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into the working directory, and undoes what importing them leaves."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "app", raising=False)  # Another test's.
    # pytest and other tests put folders on the path that have a `consumers` or an `app` too.
    others = [p for p in sys.path if not any(Path(p, n).exists() for n in ("consumers", "app.py"))]
    monkeypatch.setattr(sys, "path", others)

    def write(files):
        for name, source in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(source)
        importlib.invalidate_caches()

    yield write
    for name, module in list(sys.modules.items()):
        places = [vars(module).get("__file__"), *getattr(vars(module).get("__path__"), "_path", [])]
        if any(str(place).startswith(str(tmp_path)) for place in places):
            del sys.modules[name]


def in_a_new_process(*entries):
    """Django can be set up only once."""
    command = [sys.executable, "-P", "-c", LOAD, *entries]
    return subprocess.check_output(command, text=True).split()


@pytest.mark.parametrize(
    ("entry", "file"),
    [
        ("app", "app.py"),
        ("deep/down/my-app.py", "deep/down/my-app.py"),
        ("consumers", "consumers.py"),
        ("consumers.py", "consumers.py"),
        ("consumers", "consumers/__init__.py"),
        ("consumers.billing", "consumers/billing.py"),
        ("operations.billing", "operations/billing.py"),
    ],
)
def test_a_users_module_loads_beside_the_built_in_ones(project, entry, file):
    project({file: BILLING})
    assert list(load_consumers([entry, "analytics", entry])) == ["billing", "analytics"]


@pytest.mark.parametrize(
    ("entry", "files"),
    [
        ("consumers/push.py", ["consumers/push.py"]),
        ("consumers/push.py", ["consumers/push.py", "consumers/__init__.py"]),
        ("consumers.push", ["consumers/push.py"]),
        ("analytics/__init__.py", ["analytics/__init__.py"]),
        ("analytics.handlers", ["analytics/handlers.py", "analytics/__init__.py"]),
    ],
)
def test_a_users_module_with_a_built_in_name_is_the_one_that_runs(project, entry, files):
    project(dict.fromkeys(files, "") | {files[0]: BILLING})
    assert list(load_consumers([entry, "fanline.consumers.analytics"])) == ["billing", "analytics"]


@pytest.mark.parametrize("file", ["analytics.py", "analytics/__init__.py"])
def test_a_bare_name_that_fits_both_is_refused_with_the_way_to_say_each(project, file):
    project({file: BILLING, "push/notes.txt": "A plain folder is no module."})
    with pytest.raises(UsageError, match="both") as refusal:
        load_consumers(["analytics"])
    theirs, ours = re.search(r"Write (\S+) for yours, or (\S+) for", str(refusal.value)).groups()
    assert list(load_consumers([theirs, ours, "push"])) == ["billing", "analytics", "push"]


def test_django_apps_may_be_named_like_our_folders(project):
    settings = """
INSTALLED_APPS = ["operations", "producers"]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
"""
    handlers = """
from django.template.loader import render_to_string
from migrations import seed
from producers.models import Farm
assert render_to_string("mail.txt") == seed.GREETING
"""
    project(
        {
            ".env": "DJANGO_SETTINGS_MODULE=settings",
            "settings.py": settings,
            "migrations/seed.py": "GREETING = 'Hello'",
            "operations/__init__.py": "",
            "operations/templates/mail.txt": "Hello",
            "operations/handlers.py": handlers + BILLING,
            "producers/__init__.py": "",
            "producers/models.py": "from django.db.models import Model\nclass Farm(Model): pass",
        }
    )
    assert in_a_new_process("operations.handlers", "timeline") == ["billing", "timeline"]


def test_a_file_in_a_package_is_the_same_as_its_module(project):
    importing = {"src/shop/app.py": "from .billing import billing"}
    project({"src/shop/__init__.py": "", "src/shop/billing.py": BILLING, **importing})
    assert list(load_consumers(["src/shop/app.py", "shop.billing"])) == ["billing"]


def test_a_users_consumers_py_may_be_on_the_import_path(project, tmp_path):
    project({"lib/consumers.py": BILLING})
    sys.path.insert(0, str(tmp_path / "lib"))
    assert list(load_consumers(["consumers", "timeline"])) == ["billing", "timeline"]


@pytest.mark.parametrize(
    ("entry", "naming"),
    [
        ("shop.app", {"manage.py": "setdefault('DJANGO_SETTINGS_MODULE', 'shop.settings')"}),
        ("shop/app.py", {".env": "DJANGO_SETTINGS_MODULE=shop.settings"}),
    ],
)
def test_django_is_set_up_first(project, entry, naming):
    project(
        {
            "shop/__init__.py": "",
            "shop/settings.py": "INSTALLED_APPS = ['shop']",
            "shop/models.py": "from django.db.models import Model\nclass Order(Model): pass",
            "shop/app.py": "from .models import Order" + BILLING,
            **naming,
        }
    )
    assert in_a_new_process(entry) == ["billing"]


@pytest.mark.parametrize(
    ("entries", "source", "message"),
    [
        (["lost.py"], "", r"there is no .*lost\.py"),
        (["lost"], "", "No module named 'lost'"),
        (["app"], "", "has no consumer"),
        (["app"], "\n1 / 0", r"app\.py:2: ZeroDivisionError"),
        (["app"], BILLING + BILLING.splitlines()[-1], r"app\.py:5: .* two handlers"),
        (["app"], BILLING.rpartition("billing.")[0], "has no handler"),
        (["app", "analytics"], BILLING.replace('"billing"', '"analytics"'), "two consumers named"),
    ],
)
def test_what_cannot_be_loaded_is_explained(project, entries, source, message):
    project({"app.py": source})
    with pytest.raises(UsageError, match=message):
        load_consumers(entries)
