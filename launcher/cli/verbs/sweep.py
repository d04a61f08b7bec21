import csv
from typing import Any

import click

from launcher.cli.options import Shared, script_options, verb


@verb("sweep", takes_a_command=True)
@click.option("--set", "sets", multiple=True, metavar="NAME=A,B", help="The values of {NAME}. Repeat it for each name.")
@click.option("--gpus", type=click.IntRange(min=1), default=1, metavar="N", help="GPUs for each trial. Default: 1.")
@script_options
@click.option("--replace", is_flag=True, help="Stop a live run of this job first.")
@click.option("--no-sync", is_flag=True, help="Use the code that is already on the hosts.")
def command(
    shared: Shared, words: tuple[str, ...], sets: tuple[str, ...], gpus: int, replace: bool, no_sync: bool, **rest: Any
) -> int:
    """Queue one trial for each combination of values, and return.

    Trials take GPUs as they come free. `status`, `logs`, `wait` and `stop` work on the sweep.

    \b
    Example:
      ddpctl sweep --set lr=0.1,0.01 --set seed=1,2,3 train.py --lr {lr} --seed {seed}
    """
    from launcher.cli.outcome import report

    values: dict[str, list[str]] = {}
    for name, equals, listed in (each.partition("=") for each in sets):
        if not equals or name in values:
            problem = "is given twice" if equals else "has no values"
            raise click.UsageError(f"--set {name} {problem}. Write it once, as in --set {name}=A,B.")
        values[name] = _values(name, listed)
    status = shared.cluster(words, **rest).sweep(values, gpus=gpus, replace=replace, sync=not no_sync)
    return report(shared.terminal, status)


def _values(name: str, listed: str) -> list[str]:
    """Split at commas, as in a line of CSV: a value in double quotes may hold one."""
    try:
        values = [value.strip() for row in csv.reader([listed], skipinitialspace=True, strict=True) for value in row]
    except csv.Error as error:
        raise click.UsageError(f"--set {name} cannot be split into values: {error}.") from None
    if "" in values:
        raise click.UsageError(f"--set {name} has an empty value. Remove the extra comma.")
    if any(value.count("[") != value.count("]") for value in values):
        raise click.UsageError(f"""--set {name} has a comma inside [ ]. Quote such values: '{name}="[1,2]","[3,4]"'""")
    return values
