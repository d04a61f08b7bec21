import json
import random
import shlex

import pytest

from launcher.host.runs.lines import MAX_LINE, LineCutter, secret_forms


def cut(pieces, secrets=(), step=0.0):
    cutter = LineCutter(secret_forms(secrets))
    return b"".join(cutter.feed(piece, index * step) for index, piece in enumerate(pieces)) + cutter.finish()


def in_pieces(rng, data):
    cuts = sorted(rng.sample(range(len(data)), 20))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.parametrize("seed", range(20))
def test_lines_come_whole_however_the_pipe_cuts_them(seed):
    rng = random.Random(seed)
    lines = [bytes(rng.choices(b"ab \xff\xc3\xa9\x1b\0", k=rng.randrange(30))) + b"z" for _ in range(40)]
    cutter, found = LineCutter(), []
    for piece in in_pieces(rng, b"".join(line + rng.choice([b"\n", b"\r\n"]) for line in lines)):
        found.append(cutter.feed(piece, 0.0))
        assert found[-1][-1:] in (b"", b"\n")
    assert b"".join(found).split(b"\n")[:-1] == lines


def test_a_last_line_without_an_end_is_kept():
    assert cut([b"a\n\nb"]) == b"a\n\nb\n"


def test_a_progress_bar_is_sampled_each_second_and_ends_at_its_last_state():
    states = [b"\r%d%%" % percent for percent in range(0, 101, 5)]
    assert cut([*states, b"\n"], step=0.125) == b"0%\n40%\n80%\n100%\n"


def test_a_bar_whose_last_state_was_shown_is_not_repeated():
    assert cut([b"\r50%", b"\r100%", b"\n", b"100%\n"], step=2) == b"50%\n100%\n100%\n"


def test_a_bar_that_is_wiped_leaves_the_line_that_replaces_it():
    assert cut([b"\r10%", b"\r   \r", b"loss 1\n"]) == b"10%\nloss 1\n"


@pytest.mark.parametrize("seed", range(10))
def test_a_secret_is_hidden_however_it_is_cut_or_quoted(seed):
    secret = "pass'w\\ord\"é\nsecond-line"
    text = f"a {secret} b {secret!r} c\n".encode()
    assert cut(in_pieces(random.Random(seed), text), [secret]) == b"a ***\n*** b '***\\n***' c\n"


def test_an_endless_line_is_split_but_not_inside_a_secret_or_a_character():
    text = cut(["é".encode() * MAX_LINE + b"hunt", b"er22 end\n"], ["hunter22"]).decode()
    assert text.count("\n") == 2
    assert text.replace("\n", "") == "é" * MAX_LINE + "*** end"


def test_a_very_short_secret_does_not_garble_the_log():
    assert cut([b"step 1\n"], ["1"]) == b"step 1\n"


@pytest.mark.parametrize("secret", ["s3cret \n", 'clé"s3cret', "it's é s3cret"])
def test_a_secret_is_hidden_however_it_is_stripped_or_quoted(secret):
    as_json = [json.dumps(secret), json.dumps(secret, ensure_ascii=False)]
    in_python = [repr(secret), repr(f'"{secret}'), ascii(secret), repr(secret.encode())]
    for text in (secret.strip(), shlex.quote(secret), *as_json, *in_python):
        assert b"s3cret" not in LineCutter(secret_forms([secret])).feed(f"{text}\n".encode(), 0.0)
