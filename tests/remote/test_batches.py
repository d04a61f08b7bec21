import random

import pytest

from launcher.config.model import Sync
from launcher.contract.sync import UNKNOWN
from launcher.project.manifest import take_manifest
from launcher.remote.batches import BATCH, Batches


def received(batches):
    """Each finished file's signature and content."""
    partial, files = {}, {}
    for pieces, blob in batches:
        for name, signature, size, last in pieces:
            partial[name], blob = partial.get(name, b"") + blob[:size], blob[size:]
            if last:
                files[name] = signature, partial.pop(name)
        assert not blob
    assert not partial
    return files


def test_hosts_that_want_different_files_each_get_theirs_whole(tmp_path):
    sizes = [0, 1, BATCH - 1, BATCH, BATCH + 1, 2 * BATCH, 7]
    contents = {f"f{index}": random.Random(index).randbytes(size) for index, size in enumerate(sizes)}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    manifest = take_manifest(tmp_path, Sync())
    batches = Batches(manifest)

    for names in (list(contents), list(contents)[3:], list(contents)):
        assert received(batches.of(names)) == {name: (manifest.signatures[name], contents[name]) for name in names}


@pytest.mark.parametrize("new_size", [0, BATCH + 5, 5 * BATCH])
def test_a_file_that_changes_size_under_way_still_ends_and_is_marked(tmp_path, new_size):
    (tmp_path / "f").write_bytes(b"a" * 3 * BATCH)
    stream = Batches(take_manifest(tmp_path, Sync())).of(["f"])
    first = next(stream)
    (tmp_path / "f").write_bytes(b"b" * new_size)

    assert received([first, *stream])["f"][0].endswith(UNKNOWN)
