"""What a run measured, and the scores that follow from it. Internal, and free of torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import geometric_mean

from flash_attn.bench.cell import Cell, floor_us
from flash_attn.bench.cells import SUSTAINED_FA3

OURS = "ours"
# Our calls of a cell's neighbours.
NEIGHBOUR = "neighbour"
METHODS = ("rested", "sustained", "host", "busy")
REST_SECONDS = 0.12
# Recorded times are rescaled when the peers that ship with torch drift further than this.
DRIFT_LIMIT = 0.03
DRIFT_PEERS = ("cudnn", "fa2")
_FORCED = f"{OURS}-"


def forced(backend: str) -> str:
    """The name under which our call is timed with this backend forced."""
    return _FORCED + backend


def is_peer(name: str) -> bool:
    return name not in (OURS, NEIGHBOUR) and not name.startswith(_FORCED)


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    architecture: str
    software: str
    peers: tuple[str, ...]  # those that import here

    @property
    def is_gpu(self) -> bool:
        return self.device.startswith("cuda")


@dataclass(frozen=True)
class Settings:
    device: str
    peers: tuple[str, ...]
    rounds: int = 5
    backend: str | None = None
    every_backend: bool = False
    rest: float = REST_SECONDS


@dataclass
class Result:
    cell: Cell
    method: str
    backend: str = ""
    times_us: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    # For the method "busy": the times without the busy block.
    alone_us: dict[str, float] = field(default_factory=dict)
    # Why a form of a peer's call failed, where another form was timed.
    lost_forms: dict[str, str] = field(default_factory=dict)
    # The peer whose call left the device unusable.
    faulted_by: str = ""

    @property
    def takers(self) -> list[str]:
        """The backends that were forced on the cell and did not refuse it."""
        names = (*self.times_us, *self.failures)
        return [name.removeprefix(_FORCED) for name in names if name.startswith(_FORCED)]

    def against(self, peer: str) -> float | None:
        """The peer's time in this run over ours, if both were timed."""
        times = self.times_us
        return times[peer] / times[OURS] if {OURS, peer} <= times.keys() else None

    def neighbour_us(self) -> float | None:
        neighbours = self.cell.neighbours
        return self.times_us.get(neighbours[0].called_by or NEIGHBOUR) if neighbours else None

    def over_neighbour(self) -> float | None:
        """Our time over the neighbours', once each is divided by the floor of its work."""
        ours, theirs = self.times_us.get(OURS), self.neighbour_us()
        if not (ours and theirs):
            return None
        return (ours / floor_us(self.cell)) / (theirs / floor_us(*self.cell.neighbours))

    def over_alone(self, name: str = OURS) -> float | None:
        """The time beside a busy block over the time alone."""
        return self.times_us[name] / self.alone_us[name] if name in self.alone_us else None


@dataclass(frozen=True)
class Run:
    machine: Machine
    results: list[Result]
    command: str

    def of(self, method: str, group: str | None = None) -> list[Result]:
        """The results of a method, and of one of `SCORE_GROUPS` if that is given."""
        results = [result for result in self.results if result.method == method]
        return [result for result in results if group in (None, result.cell.score_group)]

    def against_peers(self, method: str) -> list[Result]:
        return [result for result in self.of(method) if not result.cell.neighbours]

    @property
    def uses_records(self) -> bool:
        return self.machine.architecture == "sm90"

    def drift(self) -> float | None:
        """How much longer cuDNN and FA2 took in this run than on record."""
        ratios = [
            result.times_us[peer] / result.cell.recorded_us[peer]
            for result in self.of("rested")
            for peer in DRIFT_PEERS
            if peer in result.times_us and peer in result.cell.recorded_us
        ]
        return geometric_mean(ratios) if ratios and self.uses_records else None

    def record_scale(self) -> float:
        drift = self.drift()
        return drift if drift is not None and abs(drift - 1) > DRIFT_LIMIT else 1.0

    def recorded_us(self, result: Result) -> dict[str, float]:
        """The peers' times on record that compare with this result."""
        cell = result.cell
        if not self.uses_records:
            return {}
        if result.method == "rested":
            # The survey's record stands in only for a peer that did not run.
            absent = {p: time for p, time in cell.surveyed_us.items() if p not in result.times_us}
            scale = self.record_scale()
            return {peer: time * scale for peer, time in (cell.recorded_us | absent).items()}
        rate = SUSTAINED_FA3.get((cell.name, cell.group))
        if rate and cell.recorded_us and result.method == "sustained":
            return {"fa3": cell.flops() / 1e6 / rate}
        return {}

    def best(self, result: Result) -> tuple[str, float] | None:
        """The peer to beat and its time. A record of every peer takes the place of this run's."""
        if result.cell.neighbours:
            return None
        times = {f"{peer}*": time for peer, time in self.recorded_us(result).items()}
        if not (times and result.cell.recorded_us):
            times |= {name: time for name, time in result.times_us.items() if is_peer(name)}
        return min(times.items(), key=lambda item: item[1], default=None)

    def score(self, result: Result) -> float | None:
        best = self.best(result)
        return best[1] / result.times_us[OURS] if best and OURS in result.times_us else None

    def scored(self, group: str) -> list[Result]:
        """Scores against the records and against live peers are not averaged together."""
        results = self.of("rested", group)
        return [r for r in results if r.cell.recorded_us and self.uses_records] or results
