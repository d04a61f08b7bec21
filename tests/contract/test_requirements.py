import pytest

from launcher.contract.requirements import digest


def digest_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return digest("requirements.txt", str(folder))


@pytest.mark.parametrize(
    ("line", "other"),
    [
        ("-r sub/a.txt", "sub/a.txt"),
        ("-rsub/a.txt  # why", "sub/a.txt"),
        ("--requirement=sub/a.txt", "sub/a.txt"),
        ("--constraint \\\n  'sub dir/a.txt'", "sub dir/a.txt"),
        ("-e .", "pyproject.toml"),
        ("--editable ./lib[fast]", "lib/setup.py"),
        ("wheels/a-1-py3-none-any.whl ; python_version > '3'", "wheels/a-1-py3-none-any.whl"),
        ("a @ file:wheels/a.tar.gz", "wheels/a.tar.gz"),
    ],
)
def test_a_change_in_a_file_that_a_line_names_counts(tmp_path, line, other):
    assert digest_of(tmp_path, {"requirements.txt": line, other: "a"}) != digest_of(tmp_path, {other: "b"})


def test_a_nested_file_names_others_from_its_own_folder_and_may_loop(tmp_path):
    files = {"requirements.txt": "-r sub/a.txt", "sub/a.txt": "-r b.txt\n-r ../requirements.txt", "sub/b.txt": "a"}
    assert digest_of(tmp_path, files) != digest_of(tmp_path, {"sub/b.txt": "b"})


@pytest.mark.parametrize("saved", [b"# why\n\na==1  # pinned\nb\n", b"a==1\r\nb\r\n", "a==1\nb".encode("utf-16")])
def test_comments_line_ends_and_encodings_do_not_count(tmp_path, saved):
    assert digest_of(tmp_path, {"requirements.txt": "a==1\nb"}) == digest_of(tmp_path, {"requirements.txt": saved})
