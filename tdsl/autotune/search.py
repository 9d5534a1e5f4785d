"""The search: from the best config so far, try the neighbours that the model favours, and race them."""

from __future__ import annotations

import heapq
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tdsl.autotune import timing
from tdsl.autotune.model import predict
from tdsl.autotune.trial import Trial
from tdsl.codegen.configs import DEFAULTS, Space
from tdsl.codegen.schedule import Config
from tdsl.ir import Sizes
from tdsl.ir.errors import CompileError
from tdsl.runtime import progress
from tdsl.runtime.binaries import Binaries
from tdsl.runtime.built import Built, Draft, build, draft
from tdsl.runtime.jobs import OutOfTime, Overrun, compilers

#: A rival must be this much faster to take the lead, or noise would choose.
_MARGIN = 0.98
#: The model's slowdown, against the config that it came from, beyond which a neighbour is not tried.
_HOPELESS = 2.5
#: How many configs in a row may have all their neighbours tried in vain.
_PATIENCE = 3
#: Poisoning and comparing a candidate's results takes about as long as running it so many times.
_RUNS_IN_A_CHECK = 3
#: The seconds that are kept back for a step that takes longer than foreseen, and for saving the result.
_SPARE = 0.2
#: Parameters that are worth moving together, and which way the second goes when the first grows.
_PAIRS = (
    *(("outer", "lane", 1), ("outer", "inner", -1), ("split", "inner", -1), ("split", "outer", 1)),
    *(("m", "n", 1), ("m", "n", -1), ("k", "stages", -1), ("k", "n", -1), ("split", "n", 1)),
    *((name, "warps", 1) for name in ("outer", "inner", "m", "n")),
)
#: Knobs of which any value is as near as any other.
_UNORDERED = ("packs", "vectors", "across")
#: Tiles to go with a change of algorithm, since those that suited the other one will not do.
_OTHER_ALGORITHM = {
    1: ({"m": 16, "n": 64, "k": 128}, {"m": 64, "n": 16, "k": 128}, {"m": 64, "n": 64, "k": 64}),
    0: ({"m": 1, "n": 16, "k": 512}, {"m": 16, "n": 1, "k": 512}, {"m": 4, "n": 256, "k": 8}),
}


@dataclass(frozen=True)
class Dropped:
    config: Config
    reason: str
    #: It ran and gave a wrong result, which no config should.
    wrong: bool = False


@dataclass
class Winner:
    config: Config
    seconds: float
    untuned_seconds: float
    timed: int = 1
    dropped: list[Dropped] = field(default_factory=list)


def neighbours(space: Space, config: Config) -> Iterator[tuple[float, Config]]:
    """Configs near `config`, each with a handicap for how far it is."""
    own = {name: {**DEFAULTS, **config}[name] for name in space.choices if name != "vendor"}

    def moved(**steps: int) -> Config:
        result = dict(own)
        for name, step in steps.items():
            values = space.choices[name]
            result[name] = values[min(max(values.index(own[name]) + step, 0), len(values) - 1)]
        return result

    # Trials find their data in the cache, as a model does not its weights, so they would undervalue fetching.
    settled = {"prefetch"} if own.get("prefetch") and space.kernel.family == "contract" else set()
    for name in (name for name in own if name not in settled):
        if name in _UNORDERED:
            yield from ((1.03, {**own, name: value}) for value in space.choices[name])
        else:
            yield from ((1 + 0.04 * abs(step), moved(**{name: step})) for step in (1, -1, 2, -2, 4, -4))
    for (first, second, sign), step in itertools.product(_PAIRS, (1, -1, 2, -2)):
        if first in own and second in own:
            yield 1.02 + 0.04 * abs(step), moved(**{first: step, second: sign * step})
    for dot in set(space.choices.get("dot", ())) - {own.get("dot")}:
        others = ({**own, **tiles, "dot": dot} for tiles in _OTHER_ALGORITHM[dot])
        yield from ((1.04, other) for other in others if space.admits(other))


def identity(one: Draft) -> object:
    """Equal for configs that small extents make the same."""
    launches = [([a.tile for a in x.axes], sorted(x.options.items())) for x in one.schedule.launches]
    newer = [one.config.get(name, default) for name, default in DEFAULTS.items()]
    return repr((launches, one.config.get("dot"), newer))


@dataclass(eq=False)
class _Runner:
    draft: Draft
    built: Built
    run: Callable[[], None]
    #: Its time over the leader's when they raced, times the leader's over the untuned config's.
    score: float = 1.0


class Search:
    """It never goes on past the deadline of its `binaries`, if it can foresee that a step would."""

    def __init__(self, space: Space, sizes: Sizes, binaries: Binaries, fits: Callable[[Draft], bool]) -> None:
        self.space, self.sizes, self.binaries, self.fits = space, sizes, binaries, fits
        self.backend = binaries.backend
        self.trial = Trial(space, sizes, self.backend)
        self.stopwatch = timing.stopwatch(self.backend)
        #: What running a candidate once last cost, in seconds.
        self.one_run = 0.0
        #: The outcome, as far as races have told it.
        self.so_far: Winner | None = None
        self.queue: list[tuple[float, int, Draft]] = []
        self.order = itertools.count()
        self.seen: set[object] = set()
        self.dropped: list[Dropped] = []
        #: Whether a candidate took the compiler's whole time limit, as the next ones might.
        self.overran = False

    def run(self, untuned: Built, starts: Sequence[Config], deadline: float | None) -> Winner:
        """`starts` are tried first. With no deadline, only the untuned config is timed.

        Setting up may have taken all of the time, so the search goes on until it has timed some rival.
        If it must stop before that, it raises OutOfTime.
        """
        try:
            return self._run(untuned, starts, deadline)
        except OutOfTime:
            if self.so_far is None:
                raise
            return self.so_far

    def _afford(self, runs: int = 0) -> None:
        progress.tick()
        if time.monotonic() + runs * self.one_run > self.binaries.deadline - _SPARE:
            raise OutOfTime

    def watch(self, works: Sequence[timing.Work]) -> list[float]:
        self._afford(len(works))
        began, seconds = time.monotonic(), self.stopwatch(works)
        self.one_run = (time.monotonic() - began) / len(works)
        return seconds

    def _fault(self, built: Built) -> str | None:
        self._afford(_RUNS_IN_A_CHECK)
        return self.trial.fault(built)

    def _run(self, untuned: Built, starts: Sequence[Config], deadline: float | None) -> Winner:
        one = draft(self.space, untuned.config, self.sizes)
        first = leader = _Runner(one, untuned, self.trial.runner(untuned))
        self.seen.add(identity(one))
        self.one_run = self._predicted(one)
        gemm = {**untuned.config, "split": 1, "vendor": 1}
        is_gemm = self.space.admits(gemm) and self.space.schedule(gemm, self.sizes).calls
        for config in [*starts, gemm] if is_gemm else starts:
            self._offer(config, lambda _: 0.0)
        unexpanded, timed, patience, last_round = [first], 1, _PATIENCE, 0.0
        # On some data, right code and NumPy differ. Then the first candidate that agrees is trusted.
        doubtful = deadline is not None and self._fault(untuned) is not None
        while deadline is not None and (timed == 1 or time.monotonic() + 0.7 * last_round < deadline):
            began = time.monotonic()
            if leader in unexpanded or (not self.queue and unexpanded and (patience := patience - 1)):
                parent = leader if leader in unexpanded else min(unexpanded, key=lambda runner: runner.score)
                unexpanded.remove(parent)
                self._expand(parent)
                continue
            if not self.queue or self.overran:
                break
            rivals = self._next_rivals(leader)
            winner, seconds = self._race(leader, rivals, doubtful)
            if winner is not leader:
                leader, patience, doubtful = winner, _PATIENCE, False
            wrong = [dropped.config for dropped in self.dropped]
            unexpanded += (rival for rival in rivals if rival.draft.config not in wrong)
            unexpanded = sorted(unexpanded, key=lambda runner: (runner is not leader, runner.score))[
                :_PATIENCE
            ]
            timed, last_round = timed + len(rivals), time.monotonic() - began
            self.so_far = Winner(leader.draft.config, seconds, seconds / leader.score, timed, self.dropped)
        if leader is first and self.so_far:
            return self.so_far
        times = timing.race({runner: runner.run for runner in (first, leader)}, self.watch)
        if times[leader] > times[first] and self._fault(untuned) is None:
            leader = first
        return Winner(leader.draft.config, times[leader], times[first], timed, self.dropped)

    def _predicted(self, one: Draft) -> float:
        return predict(one.schedule, self.sizes, self.space.target)

    def _offer(self, config: Config, priority: Callable[[Draft], float]) -> None:
        key = tuple(sorted(config.items()))
        if key in self.seen:
            return
        self._afford()
        one = draft(self.space, config, self.sizes)
        if identity(one) not in self.seen and self.fits(one) and (rank := priority(one)) < _HOPELESS:
            heapq.heappush(self.queue, (rank, next(self.order), one))
            self.seen.add(identity(one))
        self.seen.add(key)

    def _expand(self, parent: _Runner) -> None:
        scale = parent.score / self._predicted(parent.draft)
        for handicap, config in neighbours(self.space, parent.draft.config):
            self._offer(config, lambda one: handicap * scale * self._predicted(one))  # noqa: B023

    def _next_rivals(self, leader: _Runner) -> list[_Runner]:
        drafts = [heapq.heappop(self.queue)[2] for _ in range(min(max(compilers(), 4), len(self.queue)))]
        rivals = []
        for one, built in zip(drafts, build(drafts, self.binaries, save=False)):
            self.overran |= isinstance(built, Overrun)
            rival = self._runner(one, built, leader) if isinstance(built, Built) else str(built)
            if isinstance(rival, str):
                self.dropped.append(Dropped(one.config, rival.splitlines()[0]))
            else:
                rivals.append(rival)
        return rivals

    def _runner(self, one: Draft, built: Built, leader: _Runner) -> _Runner | str:
        """Or why it may not race."""
        if _spills(built) > _spills(leader.built):
            return f"it spills {_spills(built)} bytes of registers"
        try:
            return _Runner(one, built, self.trial.runner(built))
        except CompileError as error:
            return str(error)

    def _race(self, leader: _Runner, rivals: Sequence[_Runner], doubtful: bool) -> tuple[_Runner, float]:
        """The new leader and its time: the fastest that is clearly faster, or any if in doubt, and right."""
        times = timing.race({runner: runner.run for runner in (leader, *rivals)}, self.watch, leader)
        for rival in rivals:
            rival.score = leader.score * times[rival] / times[leader]
        for runner, seconds in times.items():
            if runner is not leader and (doubtful or seconds < _MARGIN * times[leader]):
                if (fault := self._fault(runner.built)) is None:
                    return runner, seconds
                self.dropped.append(Dropped(runner.draft.config, fault, wrong=not doubtful))
        return leader, times[leader]


def _spills(built: Built) -> int:
    return sum(binary.resources.spill_bytes for binary in built.binaries)
