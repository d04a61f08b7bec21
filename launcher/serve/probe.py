"""Measures the devices of one host's stages: `python -m launcher.serve.probe ENGINE RANKS`."""

import json
import sys
import time
from collections.abc import Callable

from launcher.contract.devices import MARK

# Larger than a processor's caches, and on a GPU large enough to hide the launch of a kernel.
_ON_A_CPU, _ON_A_GPU = 4096, 8192


def main() -> None:
    engine, ranks = sys.argv[1], int(sys.argv[2])
    print(MARK + json.dumps([_mlx()] * ranks if engine == "mlx" else _torch(ranks)))


def _torch(ranks: int) -> list[float]:
    import torch

    def measure(device: str) -> float:
        side = _ON_A_CPU if device == "cpu" else _ON_A_GPU
        matrix, vector = torch.ones(2 * side, side, device=device), torch.ones(side, device=device)
        return float(matrix.nbytes / _shortest(lambda: (matrix @ vector)[0].item()))

    if count := torch.cuda.device_count():
        cards = [measure(f"cuda:{n}") for n in range(min(count, ranks))]
        return [cards[rank % count] for rank in range(ranks)]
    if torch.backends.mps.is_available():
        return [measure("mps")] * ranks
    return [measure("cpu")] * ranks


def _mlx() -> float:
    import mlx.core as mx

    side = _ON_A_GPU if mx.metal.is_available() else _ON_A_CPU
    matrix, vector = mx.contiguous(mx.ones((2 * side, side))), mx.contiguous(mx.ones(side))
    return float(matrix.nbytes / _shortest(lambda: mx.eval(matrix @ vector)))


def _shortest(work: Callable[[], object]) -> float:
    """Returns the shortest of several times, because other programs only ever add to one."""
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 0.5 and len(times) < 50):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


if __name__ == "__main__":
    main()
