"""The placer and the applicants together, on seeded random histories with a fake clock, network and claims."""

import random
from collections import deque
from dataclasses import dataclass, field

import pytest

from launcher.contract.queue import Candidate, GpuClaim, Request, Ticket
from launcher.host.supervisor.queue.applicant import Applicant
from launcher.host.supervisor.queue.messages import Call, TrialEnd
from launcher.host.supervisor.queue.placer import Placer

STEP, TIMEOUT, LIMIT = 0.25, 30.0, 600.0


@dataclass
class Posted:
    name: str
    claims: dict

    def close(self):
        self.claims.pop(self.name, None)


class Host:
    """Its claims, and the GPUs that a stranger's process uses."""

    def __init__(self, size):
        self.size, self.claims, self.strangers, self.posts = size, {}, set(), 0

    def post(self, claim):
        self.posts += 1
        self.claims[str(self.posts)] = claim
        return Posted(str(self.posts), self.claims)

    def listed(self):
        return dict(self.claims)

    def is_live(self, name):
        return name in self.claims

    def used(self, claimed, to_book):
        return self.strangers

    def free_ports(self, count):
        return (0,) * count


@dataclass
class Member:
    """One run's supervisor on one host. Messages are delayed, and arrive in order."""

    applicant: Applicant | None = None
    call: Call = field(default_factory=Call)
    offers: deque = field(default_factory=deque)
    calls: deque = field(default_factory=deque)
    running: list = field(default_factory=list)  # of (end, grant)
    ends: list = field(default_factory=list)
    waiting: bool = True
    crashed: bool = False


class Run:
    def __init__(self, number, hosts, chance, arrival):
        names = sorted(chance.sample(sorted(hosts), chance.randint(1, len(hosts))))
        sizes = [hosts[name].size for name in names]
        sweep = {"x": ("v",) * chance.randint(1, 4)} if chance.random() < 0.3 else None
        gpus = chance.randint(1, max(sizes) if sweep else sum(sizes))
        candidates = {name: Candidate(name, size, size) for name, size in zip(names, sizes, strict=True)}
        keeps_all_hosts = not sweep and chance.random() < 0.2
        self.request = Request(Ticket(number, 0, str(number)), gpus, True, candidates, sweep, keeps_all_hosts)
        self.arrivals = {name: arrival + chance.random() * 2 for name in names}
        self.members = {name: Member() for name in names}
        self.placer = Placer(self.request, TIMEOUT, arrival)
        self.first = names[0]
        self.stop_at = arrival + chance.random() * 10 if chance.random() < 0.1 else LIMIT
        self.crash = (chance.choice(names), arrival + 2 + chance.random() * 10) if chance.random() < 0.15 else None
        self.started = []  # of (trial, host, units)


class World:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.hosts = {f"h{number}": Host(chance.choice([1, 2, 2, 4])) for number in range(chance.randint(1, 4))}
        # Tickets do not always arrive in their order.
        self.runs = [Run(n, self.hosts, chance, n / 2 + chance.random() * 2) for n in range(chance.randint(2, 6))]
        self.now = 0.0

    def play(self):
        while active := [(run, name) for run in self.runs for name, m in run.members.items() if m.waiting or m.running]:
            self.now += STEP
            assert self.now < LIMIT, "deadlock or starvation"
            self.chance.shuffle(active)
            self._move_strangers()
            for run, name in active:
                if self.now >= run.arrivals[name] and self.chance.random() < 0.8:
                    self._step(run, name, run.members[name])
            for run in self.runs:
                self._step_placer(run)
            for host in self.hosts.values():
                held = [unit for claim in host.claims.values() if claim.ticket is None for unit in claim.units]
                assert len(held) == len(set(held)), "a GPU is booked twice"

    def _move_strangers(self):
        for host in self.hosts.values():
            if self.chance.random() < 0.1:
                host.strangers = {self.chance.randrange(host.size)} if self.now < 10 else set()

    def _step(self, run, name, member):
        host, ticket = self.hosts[name], run.request.ticket
        if member.applicant is None:
            wish = GpuClaim("job", ticket.run, tuple(range(host.size)), ticket=ticket)
            member.applicant = Applicant(name, wish, host, host)
        member.crashed = bool(run.crash and run.crash[0] == name and self.now >= run.crash[1])
        for end, grant in list(member.running):
            if end <= self.now or member.crashed:
                grant.hold.close()
                member.running.remove((end, grant))
                member.ends.append(TrialEnd(grant.booking.trial, "succeeded", 0))
        if member.crashed:
            run.placer.hung_up(name, self.now)
            member.offers.clear()
        if member.crashed or (run.members[run.first].crashed and not member.calls):
            member.applicant.leave()
            member.waiting = False
        if member.waiting:
            self._obey(run, name, member)

    def _obey(self, run, name, member):
        host, ticket = self.hosts[name], run.request.ticket
        while member.calls and self.chance.random() < 0.8:
            member.call = member.calls.popleft()
        before = set(host.claims)
        grant = member.applicant.obey(member.call)
        for taken in set(host.claims) - before:
            is_first = not any(claim.ticket and claim.ticket < ticket for claim in host.claims.values())
            assert is_first or not host.claims[taken].units, "out of order"
            assert host.strangers.isdisjoint(host.claims[taken].units), "a stranger uses that GPU"
        if grant:
            run.started.append((grant.booking.trial, name, grant.units))
            member.running.append((self.now + self.chance.random() * 2, grant))
        member.waiting = not (member.call.verdict or (member.call.closed and not run.request.sweep))
        ends = tuple(member.ends) if member.call.closed and not member.running else None
        member.offers.append(member.applicant.offer()._replace(stop=self.now > run.stop_at, ends=ends))

    def _step_placer(self, run):
        if run.members[run.first].crashed or not run.members[run.first].applicant:
            return
        for name, member in run.members.items():
            while member.offers and self.chance.random() < 0.8:
                run.placer.hear(name, member.offers.popleft(), self.now)
        run.placer.advance(self.now)
        for name, member in run.members.items():
            call = run.placer.call(name)
            if member.waiting and call != (member.calls[-1] if member.calls else member.call):
                member.calls.append(call)


def check(seed):
    world = World(seed)
    world.play()
    assert not any(host.claims for host in world.hosts.values()), "a claim outlived its run"
    for run in world.runs:
        request, trials = run.request, [trial for trial, _, _ in run.started]
        assert not request.sweep or len(trials) == len(set(trials)), "a trial ran twice"
        if run.crash is None and run.stop_at == LIMIT:
            assert set(trials) == set(range(request.trials))
            assert sum(len(units) for _, _, units in run.started) == request.gpus * request.trials
            assert not request.sweep or run.placer.verdict.state == "succeeded"


@pytest.mark.parametrize(
    "seeds",
    [
        range(100),
        pytest.param(range(100, 2000), marks=pytest.mark.slow),
        pytest.param(range(2000, 30000), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_runs_get_their_gpus_in_order_and_none_is_booked_twice(seeds):
    for seed in seeds:
        try:
            check(seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
