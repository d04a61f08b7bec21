"""What verbs such as `exec`, `pull` and `init` return. `--json` prints these records, so fields are only ever added."""

from typing import Any, NamedTuple, Optional

from launcher.contract.errors import Finding, Refused


class CommandOutput(NamedTuple):
    """What a command printed and how it ended, with all the hosts on which both were the same."""

    hosts: tuple[str, ...]
    exit_code: int
    output: str


class Executed(NamedTuple):
    results: tuple[CommandOutput, ...]
    findings: tuple[Finding, ...]  # why the command did not run on the other hosts

    @property
    def exit_code(self) -> int:
        if self.findings:
            return Refused.exit_code
        return min(max(result.exit_code for result in self.results), 255)


class Pulled(NamedTuple):
    host: str
    folder: str
    files: int
    fetched: int  # the others were already there
    bytes: int


class Pushed(NamedTuple):
    host: str
    folder: Optional[str]  # None if it shares the folder with another host, which got the files
    files: int
    changed: int  # the others were already there
    bytes: int  # that reached it over the network


class RunRecord(NamedTuple):
    """What a run was made from."""

    job: str
    run: str
    command: tuple[str, ...]
    commit: Optional[str]
    dirty: Optional[bool]
    diff: str  # against the commit
    packages: dict[str, dict[str, str]]  # by host, the version of each


class Forwarded(NamedTuple):
    url: str  # the server's root
    base_url: str  # for OpenAI clients


class HostsFile(NamedTuple):
    path: str
    text: str
    script: Optional[str]
    hosts: list[dict[str, Any]]  # what the survey found
