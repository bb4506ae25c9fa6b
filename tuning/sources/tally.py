"""Turn readings into the fields of windows. It does no I/O."""

from collections import Counter as Counts
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuning.sources import buckets
from tuning.sources.counters import WINDOW_S, Step, salt_of, spread
from tuning.sources.coverage import Coverage, Device, Shape, coverage_of, held, shape_at, summed
from tuning.sources.presets import HISTOGRAMS, TIMED
from tuning.sources.readings import Readings
from workers.scheduling.profile import Profile

_WINDOW_US = WINDOW_S * 1_000_000
_MISSES = ("failed", "queue_full", "refused")

Fields = dict[str, Any]


@dataclass(frozen=True)
class Context:
    """What the tally needs to know of the pool."""

    tenant_of: Callable[[Mapping[str, str]], str | None]
    # A tenant's latency SLOs at some time, in milliseconds. The first is its main one.
    slos_ms: Callable[[str | None, float], Sequence[float]]
    shapes: Sequence[Shape] = ()
    # One that is good enough to split a bill by.
    profile: Profile | None = None
    behind_ingress: bool = False
    devices_per_server: int | None = None


@dataclass
class Tally:
    """By the window's start, in seconds since the epoch."""

    tenants: dict[tuple[int, str | None], Fields] = field(default_factory=dict)
    pool: dict[int, Fields] = field(default_factory=dict)
    devices: dict[Device, set[int]] = field(default_factory=dict)
    # (mean batch size, batches, their mean time in ms), for each window that shows them.
    batch_times: list[tuple[float, int, float]] = field(default_factory=list)


@dataclass
class _Cell:
    """One tenant in one window, or all of them. Sums of time are in microseconds."""

    counts: Counts[str] = field(default_factory=Counts)
    histograms: dict[str, Counts[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(Counts)
    )

    @property
    def answered(self) -> int:
        return self.counts["answered"] + self.histograms["latency_buckets"].total()

    @property
    def compute_us(self) -> int:
        """Each request's whole batch, so a batch is in it once for each of its requests."""
        return max(0, self.counts["latency_sum"] - self.counts["queue_sum"])

    def add(self, other: "_Cell") -> None:
        self.counts.update(other.counts)
        for name, histogram in other.histograms.items():
            self.histograms[name].update(histogram)


def tally(readings: Readings, context: Context, until_s: int) -> Tally:
    """The windows from the readings' start up to `until_s`."""
    wanted = set(range(readings.start_s, until_s, WINDOW_S))
    coverage = coverage_of(readings, behind_ingress=context.behind_ingress)
    gauges = {name: summed(series) for name, series in readings.gauges.items()}
    devices = held(readings, coverage, context.shapes, context.devices_per_server)
    result = Tally(devices={device: ws & wanted for device, ws in devices.items() if ws & wanted})
    cells = _cells(readings, context)
    for start_s in sorted(wanted & (coverage.seen | cells.keys())):
        levels = {name: by[start_s] for name, by in gauges.items() if start_s in by}
        window = _Window(start_s, cells[start_s], levels, readings, coverage, context)
        load = window.load(gpus=sum(start_s in ws for ws in devices.values()))
        if start_s in coverage.seen:
            result.pool[start_s] = load
        result.tenants |= window.traffic(load["busy_us"])
        if (batch_ms := window.batch_ms()) and not window.partial:
            result.batch_times.append((window.batch_size, window.batches, batch_ms))
    return result


def _cells(readings: Readings, context: Context) -> dict[int, dict[str | None, _Cell]]:
    cells: dict[int, dict[str | None, _Cell]] = defaultdict(lambda: defaultdict(_Cell))
    for signal, some in readings.counters.items():
        to_ms = readings.queries[signal].to_ms
        scale = 1000 * to_ms if signal in TIMED and signal not in HISTOGRAMS else 1
        for counter in some:
            tenant, salt = context.tenant_of(counter.labels), salt_of(counter.labels)
            bounds_ms = [round(bound * to_ms, 6) for bound in counter.bounds]
            ranges = list(zip([0, *bounds_ms], bounds_ms, strict=False))
            for step in counter.steps:
                if step.end_s <= readings.start_s or not any(step.amounts):
                    continue
                scaled = Step(step.start_s, step.end_s, tuple(a * scale for a in step.amounts))
                for start_s, amounts in spread(scaled, salt):
                    cell = cells[start_s][tenant]
                    if signal in HISTOGRAMS:
                        gained = {r: n for r, n in zip(ranges, amounts, strict=True) if n}
                        cell.histograms[signal].update(gained)
                    else:
                        cell.counts[signal] += amounts[-1]
    return cells


class _Window:
    def __init__(
        self,
        start_s: int,
        cells: Mapping[str | None, _Cell],
        levels: Mapping[str, float],
        readings: Readings,
        coverage: Coverage,
        context: Context,
    ) -> None:
        self.start_s, self.cells, self.levels = start_s, cells, levels
        self.readings, self.context = readings, context
        self.whole = _Cell()
        for cell in cells.values():
            self.whole.add(cell)
        self.shape = shape_at(context.shapes, start_s)
        self.partial = bool(readings.warnings) or start_s in coverage.partial
        self.servers = len(coverage.servers.get(start_s, ()))
        self.phase = start_s / WINDOW_S * 0.6180339887 % 1
        requests = self.whole.counts["batched_requests"] or self.whole.answered
        self.knows_batches = readings.has("batches") or self.shape.max_batch == 1
        self.batches = self.whole.counts["batches"] if readings.has("batches") else requests
        self.batches = min(self.batches, requests) if self.knows_batches else 0
        self.batch_size = requests / self.batches if self.batches else 0

    def load(self, gpus: int) -> Fields:
        replicas = round(self.levels.get("replicas", self.shape.replicas or self.servers))
        busy_us = self._busy_us(replicas / gpus if gpus else 0)
        batched = round(self.batches * self.batch_size)
        depth = self.levels.get("queue_depth", 0)
        used, free = self.levels.get("gpu_used_mib"), self.levels.get("gpu_free_mib")
        formation = buckets.sketch_of(self.whole.histograms["formation_buckets"], self.phase)
        slots = max(batched, self.batches * self.shape.max_batch) if self.shape.max_batch else 0
        each_mib = used / gpus if used is not None and gpus else None
        return {
            "partial": self.partial,
            "batches": self.batches,
            "batched_requests": batched,
            "batch_slots": slots,
            "busy_us": busy_us or 0,
            "ready_us": 0 if busy_us is None else replicas * _WINDOW_US,
            "replicas": replicas,
            "queue_depth_mean": depth,
            "queue_depth_max": round(depth),
            "formation_ms": formation.to_json(),
            "memory_peak_mib": each_mib,
            "memory_total_mib": None
            if each_mib is None or free is None
            else each_mib + free / gpus,
        }

    def traffic(self, busy_us: int) -> dict[tuple[int, str | None], Fields]:
        by_compute = (
            not self.context.behind_ingress and self._knows_compute() and self.whole.compute_us
        )
        work = {t: c.compute_us if by_compute else c.answered for t, c in self.cells.items()}
        total = max(sum(work.values()), 1)
        flags = {"partial": self.partial, "is_timed": self.readings.answers_signal != "answered"}
        found = {}
        for tenant, cell in self.cells.items():
            fields = {name: cell.counts[name] for name in _MISSES} | self._latency(tenant, cell)
            fields["device_us"] = busy_us * work[tenant] // total
            if any(fields.values()):
                found[self.start_s, tenant] = fields | flags
        return found

    def batch_ms(self) -> float | None:
        """How long its batches took, as far as the metrics alone tell."""
        if not self.batches:
            return None
        if self._knows_compute():
            requests = self.whole.answered if not self.context.behind_ingress else 0
            return self.whole.compute_us / 1000 / (requests or self.batches * self.batch_size)
        return buckets.mean_ms(self.whole.histograms["batch_time_buckets"])

    def _knows_compute(self) -> bool:
        return self.readings.has("latency_sum") and self.readings.has("queue_sum")

    def _busy_us(self, replicas_per_gpu: float) -> int | None:
        """None when nothing tells it."""
        if self.knows_batches and self.context.profile:
            return round(1000 * self.batches * _latency_ms(self.context.profile, self.batch_size))
        if self.knows_batches and self._knows_compute():
            return round(1000 * self.batches * (self.batch_ms() or 0))
        if "gpu_percent" in self.levels:
            return round(self.levels["gpu_percent"] / 100 * _WINDOW_US * replicas_per_gpu)
        return None

    def _latency(self, tenant: str | None, cell: _Cell) -> Fields:
        if self.readings.answers_signal == "answered":
            n = cell.answered
            return {"answered": n, "untimed": n, "untimed_us": cell.counts["latency_sum"]}
        histogram = cell.histograms["latency_buckets"]
        slos_ms = self.context.slos_ms(tenant, self.start_s)
        in_time = [buckets.within(histogram, slo_ms, self.phase) for slo_ms in slos_ms]
        slower = {str(float(ms)): cell.answered - n for ms, n in zip(slos_ms, in_time, strict=True)}
        return {
            "answered": cell.answered,
            "on_time": in_time[0],
            "latency_ms": buckets.sketch_of(histogram, self.phase).to_json(),
            "slower_than_ms": dict(list(slower.items())[1:]) if cell.answered else {},
        }


def _latency_ms(profile: Profile, batch_size: float) -> float:
    size = profile.input_sizes[len(profile.input_sizes) // 2]
    below, above = (profile.latency_ms(int(batch_size) + i, size) for i in (0, 1))
    return below + (above - below) * (batch_size % 1)
