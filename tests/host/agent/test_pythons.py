import os
import venv

import pytest

from launcher.host.agent import pythons


class Site:
    """A real venv that counts how often its interpreter starts."""

    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.python = folder, str(folder / "venv/bin/python")
        (self.packages,) = (folder / "venv/lib").glob("*/site-packages")
        (self.packages / "count.pth").write_text(f"import os; open('{folder}/started', 'w').close()\n")
        (self.packages / "torch-1.0.dist-info").mkdir()

    def ask(self, needs=(), python=None, machine="machine", **env):
        """Returns the packages, and whether the interpreter was started."""
        (self.folder / "started").unlink(missing_ok=True)
        cache = pythons.Cache(str(self.folder / "pythons.json"), machine)
        (found,) = cache.describe([python or self.python], env, needs)
        cache.save()
        return found and found.packages, (self.folder / "started").exists()


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(pythons, "SETTLED_AFTER", 0)
    made = Site(tmp_path)
    assert made.ask() == ({"torch": "1.0"}, True)
    return made


def test_an_unchanged_python_is_not_started_again(site):
    assert site.ask() == site.ask() == ({"torch": "1.0"}, False)


def test_an_upgrade_is_seen(site):
    (site.packages / "torch-1.0.dist-info").rename(site.packages / "torch-2.0.dist-info")

    assert site.ask() == ({"torch": "2.0"}, True)


def test_an_edited_path_file_is_seen(site):
    (site.folder / "extra/numpy-3.dist-info").mkdir(parents=True)
    with (site.packages / "count.pth").open("a") as file:
        file.write(f"{site.folder}/extra\n")

    assert site.ask() == ({"torch": "1.0", "numpy": "3"}, True)


def test_another_pythonpath_or_machine_is_asked_again(site):
    (site.folder / "extra/numpy-3.dist-info").mkdir(parents=True)

    assert site.ask(machine="another") == ({"torch": "1.0"}, True)
    assert site.ask(machine="another", PYTHONPATH=f"{site.folder}/extra") == ({"torch": "1.0", "numpy": "3"}, True)


def test_a_removed_python_is_gone(site):
    os.remove(site.python)

    assert site.ask() == (None, False)


def test_a_python_that_lacks_a_need_is_asked_each_time(site):
    assert site.ask(["numpy"]) == site.ask(["numpy"]) == ({"torch": "1.0"}, True)


def test_a_wrapper_is_asked_each_time(site):
    wrapper = site.folder / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nexec {site.python} "$@"\n')
    wrapper.chmod(0o755)

    assert site.ask(python=str(wrapper)) == site.ask(python=str(wrapper)) == ({"torch": "1.0"}, True)


def test_a_python_that_has_just_changed_is_asked_each_time(site, monkeypatch):
    monkeypatch.setattr(pythons, "SETTLED_AFTER", 3600)
    (site.packages / "new").mkdir()

    assert site.ask() == site.ask() == ({"torch": "1.0"}, True)


@pytest.mark.parametrize("text", ["{", "[]", '{"key": 1}'])
def test_a_damaged_file_is_replaced(site, text):
    (site.folder / "pythons.json").write_text(text)

    assert [site.ask()[1], site.ask()[1]] == [True, False]


@pytest.mark.parametrize(
    ("lines", "build"),
    [
        ("__version__ = '2.13.0+cpu'\ncuda: Optional[str] = None\nhip: Optional[str] = None", "cpu"),
        ("cuda: Optional[str] = '13.0'\nhip: Optional[str] = None", "cuda 13.0"),
        ("cuda = '11.8'\nhip = None", "cuda 11.8"),
        ("cuda: Optional[str] = None\nhip: Optional[str] = '7.2.1'", "hip 7.2.1"),
        ("", None),
    ],
)
def test_torchs_build_is_read_from_its_own_file_and_not_from_its_folders_name(site, lines, build):
    (site.packages / "torch").mkdir()
    (site.packages / "torch/version.py").write_text(lines)
    assert pythons.describe([site.python], {}, ())[0].torch_build == build


def test_a_slow_python_is_waited_for_if_it_is_the_only_one_and_is_otherwise_called_slow(site, monkeypatch):
    monkeypatch.setattr(pythons, "TIMEOUT", 0.05)
    (site.packages / "slow.pth").write_text("import time; time.sleep(1)\n")
    errors = {}
    cache = pythons.Cache(str(site.folder / "other.json"), "machine", errors)
    assert cache.describe([site.python, "/nowhere"], {}, ()) == [None, None]
    assert errors[site.python].startswith("did not start within")
    assert site.ask() == ({"torch": "1.0"}, True)
