"""The job of the checkpoint trials. It saves when it is told to, and checks at its start what it would resume from.

ATTEMPT.RANK.resumed     the step that it found, or what is wrong with the files
STEP.RANK.half, .saved   it has written half of that step's files, or all
"""

import json
import os
import pathlib
import shutil
import sys
import time

SIZE = 1_500_000


def names(style, step):
    """The files of a save, each with the rank that writes it."""
    folder = f"ckpt/step-{step}" if style.startswith("numbered") else "ckpt"
    if style.endswith("shards"):
        return {f"{folder}/shard{rank}.bin": rank for rank in range(3)}
    return {f"{folder}/model.bin": 0, f"{folder}/optimizer.bin": 0}


def content(name, step):
    return f"{step:8}{name:1013}".encode() * (SIZE // 1021)  # a prime, so that no two blocks are the same


def is_whole(workdir, style, step):
    try:
        return all((workdir / name).read_bytes() == content(name, step) for name in names(style, step))
    except FileNotFoundError:
        return False


def resume(style):
    """As a script does: it takes the newest that is there, and does not look for an older one if that is broken."""
    here = pathlib.Path()
    if style.startswith("numbered"):
        steps = [int(path.name.partition("-")[2]) for path in here.glob("ckpt/step-*")]
    else:
        steps = [int(path.read_bytes()[:8] or -1) for path in here.glob("ckpt/*")]
    broken = [step for step in steps if not is_whole(here, style, step)]
    return f"step {broken[0]} is not whole: {sorted(here.glob('ckpt/**/*'))}" if broken else max(steps, default=0)


def main():
    cues, rank, attempt = pathlib.Path(sys.argv[1]), int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    style = json.loads((cues / "settings").read_text())["style"]
    step = resume(style)
    (cues / f"{rank}.draft").write_text(json.dumps(step))
    (cues / f"{rank}.draft").rename(cues / f"{attempt}.{rank}.resumed")
    while not (cues / "finish").exists():
        if attempt == "0" and (cues / f"save.{step + 1}").exists():
            step += 1
            save(cues, style, step, rank)
        time.sleep(0.15)


def save(cues, style, step, rank):
    pause = json.loads((cues / f"save.{step}").read_text())
    for name in (name for name, writer in names(style, step).items() if writer == rank):
        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
        with open(name, "wb", buffering=0) as file:
            file.write(content(name, step)[: SIZE // 2])
            (cues / f"{step}.{rank}.half").touch()
            time.sleep(pause * (rank + 1) / 3)
            file.write(content(name, step)[SIZE // 2 :])
    (cues / f"{step}.{rank}.saved").touch()
    while len(list(cues.glob(f"{step}.*.saved"))) < 3:
        time.sleep(0.05)
    if rank == 0:
        for path in pathlib.Path().glob(f"ckpt/step-{step - 1}/*"):
            path.unlink()
            time.sleep(0.1)  # as for a large file, so that a fault can strike between two
        shutil.rmtree(f"ckpt/step-{step - 1}", ignore_errors=True)


if __name__ == "__main__":
    main()
