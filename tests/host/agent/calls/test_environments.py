"""The server's venv, built by real installers from folders that stand in for PyPI and for PyTorch's index."""

import os
import sys
from pathlib import Path

import pytest

from launcher.contract.environments import Recipe
from launcher.contract.errors import Refused
from launcher.host import system
from launcher.host.agent import pythons
from launcher.host.agent.calls import environments
from launcher.host.agent.session import Session
from tests.support import nvidia, setups
from tests.support.needs import TOOLS, need_program

pytestmark = pytest.mark.slow
REAL_PYTHON = os.path.realpath(sys.executable)
# uv would download the Python, so that one command is answered here.
UV = """#!/bin/sh
if [ "$1 $2" != "python install" ]; then exec {uv} "$@"; fi
folder=$UV_PYTHON_INSTALL_DIR/cpython-$3.1-linux-x86_64-gnu/bin
/bin/mkdir -p "$folder" && /bin/ln -s {python} "$folder/python3"
"""


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.pythons, self.launches = folder, [REAL_PYTHON], 0
        self.session = Session(system.current(), str(folder / "lib"), str(folder / "state"))
        (folder / "lib").mkdir()
        (folder / "lib/run.py").write_text("import sys; sys.stdin.read()")  # in place of the installer's guard
        (folder / "bin").mkdir()
        monkeypatch.setenv("PATH", str(folder / "bin"))
        monkeypatch.setattr(self.session.system, "pythons", lambda: self.pythons)
        monkeypatch.setattr(self.session.system, "tool_folders", list)
        setups.wheel(folder / "pypi", "alpha")
        for place, local, cuda in (("pypi", "", "13.0"), ("index/cu126/torch", "+cu126", "12.6")):
            files = {"torch/__init__.py": "", "torch/version.py": f"cuda: Optional[str] = {cuda!r}\n"}
            setups.wheel(folder / place, "torch", f"2.13.0{local}", files)
        (wheel,) = (folder / "index/cu126/torch").iterdir()
        wheel.with_name("index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')

    def give_uv(self):
        uv = need_program("uv", Path(sys.executable).parent)
        (self.folder / "bin/uv").write_text(UV.format(uv=uv, python=REAL_PYTHON))
        (self.folder / "bin/uv").chmod(0o755)

    def recipe(self, **settings):
        self.launches += 1
        pypi = (self.folder / "pypi").as_uri()
        env = {"DDPCTL_TORCH_INDEX": (self.folder / "index").as_uri(), "PIP_CONFIG_FILE": os.devnull}
        env |= {"UV_OFFLINE": "1", "UV_NO_CACHE": "1", "UV_FIND_LINKS": pypi}
        env |= {"PIP_INDEX_URL": pypi, "PIP_FIND_LINKS": pypi}
        return Recipe(str(self.folder), env, str(self.launches), packages=("torch==2.13.0", "alpha"), **settings)

    def prepare(self, **settings):
        built = environments.prepare(self.session, lambda line: None, self.recipe(**settings), {})
        return pythons.describe([built.python], {}, ["alpha"])[0]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def python(version):
    return need_program(f"python{version}", TOOLS / "pythons" / version / "bin")


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_an_older_driver_gets_the_older_cuda_build(machine, installer):
    if installer == "uv":
        machine.give_uv()
    nvidia.install(machine.folder / "bin", [nvidia.card(0, driver="550.163.01")])
    assert machine.prepare()[2:4] == ({"torch": "2.13.0+cu126", "alpha": "1.0"}, "cuda 12.6")


def test_a_python_or_a_venv_whose_torch_does_not_fit_the_gpus_is_passed_over(machine):
    machine.give_uv()
    nvidia.install(machine.folder / "bin", [nvidia.card(0), nvidia.card(1, "Tesla V100", capability="7.0")])
    for_hopper = machine.prepare(gpus=("0",))
    machine.pythons.append(for_hopper.path)
    assert (for_hopper.cuda, machine.prepare().cuda) == ("13.0", "12.6")
    assert machine.prepare(gpus=()) == for_hopper


def test_pythons_without_wheels_are_passed_over(machine):
    machine.give_uv()
    machine.pythons[:0] = [python("3.15"), python("3.9")]
    assert machine.prepare().version == sys.version.split()[0]
    assert not (machine.folder / "state/pythons").exists()


def test_without_a_fitting_python_uv_fetches_one_or_the_launch_is_refused(machine):
    machine.pythons[:] = [python("3.9"), python("3.15")]
    with pytest.raises(Refused, match=r"need a native Python from 3\.10 to 3\.14, and .* is 3\.15"):
        machine.prepare()
    machine.give_uv()
    assert environments.look(machine.session, machine.recipe()).pending
    assert not (machine.folder / "state/pythons").exists()
    assert machine.prepare().version == sys.version.split()[0]
    assert not environments.look(machine.session, machine.recipe()).pending
