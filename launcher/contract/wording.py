"""Numbers and lists as people read them."""

from collections.abc import Iterable, Sequence

from launcher.contract.sources import is_rank

SYSTEM_NAMES = {"linux": "Linux", "darwin": "macOS", "windows": "Windows"}


def spans(numbers: Iterable[int]) -> str:
    """0, 1, 2, 5 becomes "0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def ranks(numbers: Iterable[int]) -> str:
    unique = set(numbers)
    return f"{'rank' if len(unique) == 1 else 'ranks'} {spans(unique)}"


def process(source: str) -> str:
    return f"rank {source}" if is_rank(source) else source


def some(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def quoted(output: bytes, most: int = 6) -> str:
    """The last lines of a program's output, to end a sentence about it. Empty if it wrote nothing."""
    lines = [line.strip()[:400] for line in output.decode("utf-8", "replace").splitlines() if line.strip()][-most:]
    return f": {lines[0]}" if len(lines) == 1 else ":" * bool(lines) + "".join(f"\n    {line}" for line in lines)


def host_list(names: Iterable[str]) -> str:
    """gpu01, gpu02, gpu03, mini becomes "gpu[01-03], mini"."""
    groups: list[list[str]] = []
    for name in names:
        if groups and _follows(groups[-1][-1], name):
            groups[-1].append(name)
        else:
            groups.append([name])
    return ", ".join(map(_as_range, groups))


def _stem(name: str) -> str:
    return name.rstrip("0123456789")


def _follows(before: str, name: str) -> bool:
    stem = _stem(before)
    digits = before[len(stem) :]
    return bool(digits) and name == stem + str(int(digits) + 1).zfill(len(digits))


def _as_range(names: list[str]) -> str:
    stem = _stem(names[0])
    return ", ".join(names) if len(names) < 3 else f"{stem}[{names[0][len(stem) :]}-{names[-1][len(stem) :]}]"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}s".replace(".0s", "s")
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.{1 if count < 99.95 and unit != 'B' else 0}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def bit_rate(bytes_per_second: float) -> str:
    bits = bytes_per_second * 8
    return f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.{0 if bits >= 1e7 else 1}f} Mbit/s"
