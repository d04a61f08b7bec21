from launcher.project.revision import MAX_DIFF, Revision, diff_to_keep, read_in_background


def test_the_diff_leaves_out_files_that_are_not_synced():
    diff = "diff --git a/.env b/.env\n+KEY=abc\ndiff --git a/a b.py b/a b.py\n+x = 1\n"
    kept = diff_to_keep(diff, lambda path: path == "a b.py", [])
    assert "abc" not in kept and "a/.env" in kept and kept.endswith("+x = 1\n")


def test_a_long_diff_is_cut_and_says_so():
    kept = diff_to_keep("diff --git a/a b/a\n" + "+x\n" * MAX_DIFF, lambda path: True, [])
    assert len(kept) < MAX_DIFF + 100 and "(cut: " in kept


def test_a_broken_repository_has_no_commit(tmp_path):
    (tmp_path / ".git").write_text("nonsense")
    assert read_in_background(tmp_path)() == Revision()
