"""The scheduler, the attempt's phases, the budget and the throttle, with no I/O and no real clock."""

import heapq
import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from cargo_prefect.api import throttle
from cargo_prefect.batch.attempt import Attempt, Phase, RunIdentity
from cargo_prefect.batch.budget import Cap, Ramp, Spend, allowance
from cargo_prefect.batch.scheduler import MAX_SENDS, Scheduler, State, Stop


def identity(name):
    return RunIdentity(name, "scope", "agent", "release", "salt")


STEPS = {
    "begin_sending": (lambda attempt: attempt.begin_sending("chat", 0), {Phase.CLAIMED}),
    "land": (lambda attempt: attempt.land("reply"), {Phase.SENDING, Phase.SENT}),
    "settle": (Attempt.settle, {Phase.SENDING, Phase.SENT}),
    "release": (Attempt.release, {Phase.CLAIMED, Phase.SENDING}),
    "split": (Attempt.split, {Phase.CLAIMED, Phase.SENDING}),
}


@pytest.mark.parametrize("step", STEPS)
def test_an_attempt_refuses_every_step_that_could_send_it_twice_or_lose_it(step):
    take, allowed_from = STEPS[step]
    for phase in Phase:
        attempt = Attempt("a", "server", [b"1", b"2"], identity("run"), 0, phase)
        if phase in allowed_from:
            take(attempt)
        else:
            with pytest.raises(RuntimeError):
                take(attempt)
            assert attempt.phase is phase


class World:
    """A journal and a Cargo as plain dicts, with runs that take their steps in any order."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        numbers = self.chance.choices(range(40), k=60)
        self.rows = [(b"%d" % n, "{{ %d }}" % n if n % 7 == 0 else f"Row {n}") for n in numbers]  # noqa: UP031
        self.outcomes, self.owners, self.billed, self.on_cargo = {}, {}, Counter(), set()
        self.names = map(str, itertools.count())
        self.runs = []

    def holders(self):
        return {key: attempt for attempt in self.owners for key in attempt.keys}

    def needed(self, keys):
        return [key not in self.outcomes for key in keys]

    def start(self):
        name = next(self.names)
        scheduler = Scheduler(name, len(self.rows), self.chance.choice(["chat", "server"]))
        run = SimpleNamespace(
            identity=identity(name), scheduler=scheduler, unread=list(self.rows), carried=[]
        )
        self.runs.append(run)

    def read(self, run):
        if run.scheduler.wants_rows(self.chance.randrange(1, 9)):
            page, run.unread = run.unread[:7], run.unread[7:]
            keys = [key for key, _ in page]
            run.scheduler.offer(keys, [prompt for _, prompt in page], self.needed(keys))

    def recheck(self, run):
        keys = run.scheduler.to_check()
        run.scheduler.checked(keys, self.needed(keys))

    def claim(self, run):
        if not (lanes := run.scheduler.lanes()):
            return
        lane, holders = self.chance.choice(lanes), self.holders()
        keys, route = list(run.scheduler.candidates(lane, self.chance.randrange(1, 6))), lane.route
        assert not {key for attempt in run.carried for key in attempt.keys} & set(keys), "it has them already"
        free = [key for key in keys if key not in holders and key not in self.outcomes]
        groups = [[key] for key in free] if route == "chat" else [free] * bool(free)
        new = [Attempt(next(self.names), route, group, run.identity, 0) for group in groups]
        done = [key for key in keys if key in self.outcomes]
        run.scheduler.claimed(new, done, [key for key in keys if key in holders], [])
        for attempt in new:
            assert attempt.prompts == [dict(self.rows)[key] for key in attempt.keys]
            assert route == "chat" or not any("{{" in prompt for prompt in attempt.prompts)
            self.owners[attempt] = run
        run.carried += new

    def take_over(self, run):
        orphans = [attempt for attempt, owner in self.owners.items() if owner not in self.runs]
        for attempt in orphans:
            self.owners[attempt] = run
            if attempt.phase is Phase.CLAIMED:
                del self.owners[attempt]
        run.scheduler.took_over(attempt for attempt in orphans if attempt in self.owners)
        run.carried += iter(run.scheduler.next_inherited, None)

    def advance(self, run):
        if not run.carried:
            return
        attempt, luck = self.chance.choice(run.carried), self.chance.random()
        if attempt.phase is Phase.CLAIMED:
            attempt.begin_sending(None, 0)
            if luck < 0.75:
                self.on_cargo.add(attempt)
                self.billed.update(attempt.keys)
        elif attempt.phase is Phase.SENDING and attempt in self.on_cargo:
            attempt.land("remote")
        elif attempt.phase is Phase.SENT:
            attempt.settle()
            self.outcomes |= dict.fromkeys(attempt.keys, "answered")
            self.end(run, attempt, has_outcomes=True)
        elif luck < 0.5 and len(attempt.keys) > 1 and attempt.sender is run.identity:
            for half in attempt.split():
                run.scheduler.opened(half)
                run.carried.append(half)
                self.owners[half] = run
            self.end(run, attempt, has_outcomes=False)
        else:
            attempt.release()
            self.end(run, attempt, has_outcomes=False)

    def end(self, run, attempt, has_outcomes):
        del self.owners[attempt]
        run.carried.remove(attempt)
        run.scheduler.ended(attempt, has_outcomes=has_outcomes)

    def step(self):
        run = self.chance.choice(self.runs)
        steps = [self.read, self.recheck, self.claim, self.take_over, self.advance, self.advance]
        self.chance.choice(steps)(run)
        if run.scheduler.is_over:
            assert not run.carried
            assert run.scheduler.stop or self.outcomes.keys() == dict(self.rows).keys(), "it ended too soon"
            self.runs.remove(run)


@pytest.mark.parametrize("seeds", range(0, 300, 100))
def test_under_any_order_of_outcomes_kills_and_takeovers_no_key_is_sent_twice_and_every_key_ends(seeds):
    for seed in range(seeds, seeds + 100):
        world = World(seed)
        for _ in range(400):
            if ((luck := world.chance.random()) < 0.02 and len(world.runs) < 3) or not world.runs:
                world.start()
            elif luck < 0.03:
                world.runs.remove(world.chance.choice(world.runs))
            elif luck < 0.035:
                world.chance.choice(world.runs).scheduler.stop_for(Stop("cap", ""))
            else:
                world.step()
        world.start()
        for _ in range(20_000):
            if not world.runs:
                break
            world.step()

        assert not world.runs, f"seed {seed} does not end"
        assert world.billed == Counter(dict(world.rows).keys()), f"seed {seed}"


def test_an_abandoned_key_is_not_asked_again_and_does_not_keep_the_run_from_ending():
    scheduler = Scheduler("run", 2, "chat")
    scheduler.offer([b"1"], ["One"], [True])
    scheduler.claimed([attempt := Attempt("a", "chat", [b"1"], identity("run"), 0)], [], [], [])
    scheduler.abandoned(attempt)
    scheduler.offer([b"1"], ["One"], [True])

    assert (scheduler.state_of(b"1"), scheduler.lanes()) == (State.ABANDONED, [])
    assert scheduler.is_over
    assert [scheduler.may_send_again(attempt) for _ in range(MAX_SENDS)] == [True] * (MAX_SENDS - 1) + [False]


def test_the_first_reason_to_stop_stands_unless_the_run_is_cancelled():
    scheduler = Scheduler("run", 0, "chat")
    reasons = []
    for reason in ("cap", "error", "cancelled", "credits"):
        scheduler.stop_for(Stop(reason, ""))
        reasons.append(scheduler.stop.reason)

    assert reasons == ["cap", "cap", "cancelled", "cancelled"]


def spend_under_a_cap(prices, cap, chance, *, by_server):
    """What a run spends on shuffled prices, when its dear records may be far slower than its cheap ones."""
    prices, spend, ramp, flying, now = chance.sample(prices, len(prices)), Spend(), Ramp(), [], 0.0
    slowness, names = chance.choice([0, 100]), map(str, itertools.count())
    while True:
        allowed, limit = allowance([Cap("max_credits", cap, spend)], spend, spend, ramp)
        taken = [prices.pop() for _ in range(min(int(allowed), len(prices), 5000 if by_server else 256))]
        for group in ([taken] if taken else []) if by_server else [[price] for price in taken]:
            ramp.start(name := next(names), len(group))
            seconds = chance.lognormvariate(0, 0.5) * (1 + slowness * max(group))
            heapq.heappush(flying, (now + seconds, name, group))
        spend.in_flight += len(taken)
        if not flying:
            assert limit or not prices
            return spend.spent
        now, name, group = heapq.heappop(flying)
        ramp.end(name)
        spend.in_flight -= len(group)
        for _ in group:
            spend.book(sum(group) / len(group), True, max(group[:100]))


PRICES = {
    "even": ([0.07] * 3000, 1 + 1e-9),
    "a tenth are cheap": ([0.01] * 300 + [1.0] * 2700, 1.15),
    "a tenth are dear": ([0.01] * 2700 + [1.0] * 300, 1.15),
    "one in thirty is dear": ([0.01] * 2900 + [1.0] * 100, 1.15),
}


@pytest.mark.parametrize("prices", PRICES)
@pytest.mark.parametrize("by_server", [False, True], ids=["chat", "server"])
def test_a_cap_is_kept_whatever_the_order_of_prices_and_answers(prices, by_server):
    costs, bound = PRICES[prices]
    spent = [spend_under_a_cap(costs, 20, random.Random(seed), by_server=by_server) for seed in range(200)]
    print(f"{prices}: from {min(spent):.2f} to {max(spent):.2f} of 20")

    assert 20 - max(costs) - 1e-9 <= min(spent) <= max(spent) <= 20 * bound


@pytest.mark.parametrize("seed", range(5))
def test_the_throttle_finds_an_unannounced_limit_and_never_passes_its_own(seed, monkeypatch):
    chance, clock = random.Random(seed), SimpleNamespace(now=0.0)
    monkeypatch.setattr(throttle, "time", SimpleNamespace(monotonic=lambda: clock.now))
    rate, most = chance.choice([20, 50, 200]), chance.choice([64, 256])
    limiter, replies, statuses, tokens, filled_at = throttle.Throttle(), [], Counter(), rate, 0.0
    while clock.now < 120:
        while replies and replies[0][0] <= clock.now:
            limiter.release(*heapq.heappop(replies)[1:])
        if wait := limiter.admit(most):
            clock.now = max(clock.now + 1e-6, min(clock.now + wait, replies[0][0] if replies else 999))
            continue
        tokens, filled_at = min(rate, tokens + (clock.now - filled_at) * rate), clock.now
        status = 200 if tokens >= 1 else 429
        tokens -= status == 200
        statuses[status] += 1
        heapq.heappush(replies, (clock.now + 0.05 * chance.lognormvariate(0, 0.3), clock.now, status))
        assert len(replies) <= most

    assert statuses[200] > 0.6 * rate * 120
    assert statuses[429] < throttle.MAX_REQUESTS + 0.04 * statuses[200]
