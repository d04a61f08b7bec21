import os
import random
import subprocess

import pytest

from launcher.config.model import Sync
from launcher.contract.errors import Refused
from launcher.project.files import scan
from tests.support.needs import need_program

PATTERNS = [
    "a",
    "b",
    "a/",
    "a/**/",
    "/a",
    "/b/",
    "*.log",
    "*",
    "a/*",
    "a/**",
    "**/b",
    "a/**/x.log",
    "*/",
    "x.*",
    "[ab]",
    "b/a",
    "?.txt",
]


def make(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def names(folder, **settings):
    return [file.name for file in scan(folder, Sync(**settings))]


@pytest.mark.parametrize("seed", range(40))
def test_what_is_ignored_is_what_git_ignores(tmp_path, seed):
    git, chance = need_program("git"), random.Random(seed)
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/a/", "a/b/a/"]
    make(tmp_path, [folder + name for folder in folders for name in ("x.log", "y.txt", "z")])
    subprocess.run([git, "init", "-q"], cwd=tmp_path, check=True)
    for file in [
        ".gitignore",
        ".git/info/exclude",
        *(f"{folder}.gitignore" for folder in chance.sample(folders[1:], 2)),
    ]:
        lines = [chance.choice(["", "", "!"]) + pattern for pattern in chance.sample(PATTERNS, chance.randint(0, 3))]
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text("\n".join(lines))

    listing = [git, "-c", "core.excludesFile=/dev/null", "ls-files", "--others", "--exclude-standard"]
    assert names(tmp_path) == sorted(subprocess.check_output(listing, cwd=tmp_path, text=True).split())


def test_the_gitignore_of_a_repository_above_the_project_counts(tmp_path):
    make(tmp_path, [".git/HEAD", "jobs/one/train.py", "jobs/one/x.log", "jobs/one/out/a"])
    (tmp_path / ".gitignore").write_text("\ufeff*.log\r\n/jobs/one/out/\r\n")

    assert names(tmp_path / "jobs/one") == ["train.py"]


def test_git_and_environments_never_travel_whatever_they_are_called(tmp_path):
    make(
        tmp_path,
        [".git/HEAD", "sub/.git", "py/pyvenv.cfg", "py/lib/x", "env/conda-meta/x", "__pycache__/a.pyc", "a.py"],
    )
    (tmp_path / ".venv").symlink_to("py")
    os.mkfifo(tmp_path / "pipe")

    assert names(tmp_path, include=("*",)) == ["a.py"]


def test_exclude_adds_to_gitignore_and_include_brings_files_back(tmp_path):
    make(tmp_path, ["data/big", "data/small/a", "data/b.csv", ".env", "checkpoints/c", "a.py"])
    (tmp_path / ".gitignore").write_text("data/\n.env\n.gitignore\n")

    found = names(tmp_path, exclude=("checkpoints/",), include=("data/small/", "data/*.csv", "/.env"))

    assert found == [".env", "a.py", "data/b.csv", "data/small/a"]


def test_a_data_sized_tree_is_refused_with_its_big_files_and_the_setting(tmp_path):
    make(tmp_path, ["a.py", "data/train.bin", *(f"images/{number}" for number in range(100))])
    os.truncate(tmp_path / "data/train.bin", 3 * 10**9)
    for image in (tmp_path / "images").iterdir():
        os.truncate(image, 10**7)

    with pytest.raises(Refused) as refusal:
        names(tmp_path)

    assert "Biggest: data/train.bin (3.0 GB), images/ (1.0 GB)\n" in str(refusal.value)
    assert "max_size" in str(refusal.value)
    assert len(names(tmp_path, max_size=5 * 10**9)) == 102


def test_an_unreadable_folder_is_a_problem_only_if_it_is_to_be_sent(tmp_path, monkeypatch):
    (tmp_path / "volume").mkdir()
    (tmp_path / ".env").touch()
    scandir = os.scandir

    def without_root(path):
        if path.name == "volume":
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", without_root)
        assert [file.name for file in scan(tmp_path, Sync(exclude=("volume/",), include=(".env",)))] == [".env"]
        with pytest.raises(Refused, match="cannot read"):
            scan(tmp_path, Sync())
