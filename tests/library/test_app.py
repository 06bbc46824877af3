import importlib
import os
import subprocess
import sys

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

    def write(files):
        for name, source in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(source)
        importlib.invalidate_caches()

    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def in_a_new_process(*entries, **environment):
    command = [sys.executable, "-P", "-c", LOAD, *entries]
    return subprocess.check_output(command, env=os.environ | environment, text=True).split()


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
    assert in_a_new_process(entry, "analytics", entry) == ["billing", "analytics"]


def test_a_file_in_a_package_is_the_same_as_its_module(project):
    importing = {"src/shop/app.py": "from .billing import billing"}
    project({"src/shop/__init__.py": "", "src/shop/billing.py": BILLING, **importing})
    assert list(load_consumers(["src/shop/app.py", "shop.billing"])) == ["billing"]


def test_a_users_consumers_py_may_be_on_pythonpath(project, tmp_path):
    project({"consumers.py": BILLING})
    assert in_a_new_process("consumers", PYTHONPATH=str(tmp_path)) == ["billing"]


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
