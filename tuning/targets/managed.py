"""A pool that Batchwright serves: its knobs are a row, which the gateway and workers follow."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Max
from django.utils import timezone

from tuning.measuring import Past, window_start
from tuning.models import Change
from tuning.targets import dedicated
from tuning.targets.base import Live, Target, TargetError
from workers.models import Pool, PoolStatus, PoolWindow, Replica
from workers.placement import check_names, routed_to
from workers.runtime.spec import checked_model
from workers.scheduling.knobs import Knobs, checked_knob, checked_knobs

_NAMING_KNOBS = ("tenant_timeouts_ms", "placement", "fallback_pool")
_FAILED_STARTS = 3
_CAP_LOOKBACK = timedelta(minutes=10)
_FRESH = timedelta(seconds=10)


class ManagedTarget(Target):
    writes_in_database = True

    def values(self) -> dict[str, Any]:
        return self.pool.setting.to_json() | {"model": self.pool.model}

    def checked(self, knob: str, value: Any, others: dict[str, Any]) -> Any:
        if knob == "model":
            return checked_model(value, settings.MODEL_PATH)
        value = checked_knob(knob, value)
        # A name that has gone stale in another knob must not block this one.
        rest = {k: v for k, v in others.items() if k not in ("model", *_NAMING_KNOBS)}
        knobs = checked_knobs(rest | {knob: value})
        check_names(self.pool, knobs, list(self.pool.tenants.all()), is_new=False)
        return value

    def cautions(self, knob: str, value: Any) -> list[str]:
        if knob == "placement":
            new = dedicated.missing(routed_to(Knobs(placement=value)))
            return [f'It starts the pool "{slug}", with a replica of its own.' for slug in new]
        if knob != "model":
            return []
        others = sorted(routed_to(self.pool.setting) - {self.pool.slug})
        return [
            "The old replicas serve until the new ones are ready, so both are billed meanwhile.",
            *(f'Tenants placed in "{slug}" keep the model of that pool.' for slug in others),
        ]

    @transaction.atomic
    def write(self, change: Change, value: Any) -> None:
        pool = self.pool
        pool.refresh_from_db(from_queryset=Pool.objects.select_for_update())
        if self.values()[change.knob] == value:
            return
        if change.knob == "model":
            pool.model = value
        else:
            pool.knobs = pool.setting.to_json() | {change.knob: value}
        pool.revision += 1
        pool.twin_replicas = None  # It was worked out for the old value.
        pool.save(update_fields=["model", "knobs", "revision", "twin_replicas"])
        if change.knob == "placement":
            dedicated.open_missing(pool, change.opens_with)

    def live(self, change: Change, value: Any) -> Live | None:
        status = PoolStatus.objects.filter(pool=self.pool).first()
        if not status or status.live_revision < self.pool.revision or not status.settled_at:
            return None
        if not self._replicas_follow(change):
            return None
        if change.knob == "placement":
            dedicated.close_unused(self.pool)
        if change.knob in ("model", "min_replicas", "placement"):
            return Live(timezone.now())
        since = max(status.settled_at, change.applied_at or status.settled_at)
        return Live(since, self._no_effect(change, status))

    def _replicas_follow(self, change: Change) -> bool:
        """Whether the replicas that the value needs are serving. Gives up if they cannot start."""
        if change.rolled_back_at and change.knob != "model":
            return True  # Going back must not hang on a replica that it does not need.
        if change.knob in ("model", "min_replicas"):
            pools = [self.pool]
        elif change.knob == "placement":
            pools = list(Pool.objects.filter(slug__in=routed_to(self.pool.setting)))
        else:
            return True
        return all(self._serving(pool, change) for pool in pools)

    def _serving(self, pool: Pool, change: Change) -> bool:
        ready = pool.replicas.filter(state=Replica.State.READY)
        current = ready.filter(model_version=pool.model_version).count()
        if current >= pool.setting.min_replicas and current == ready.count():
            return True
        failed = pool.replicas.filter(
            state=Replica.State.FAILED,
            model_version=pool.model_version,
            started_at__gte=change.state_since,
        ).order_by("-pk")[:_FAILED_STARTS]
        waited_s = (timezone.now() - change.state_since).total_seconds()
        # Only while a worker is there to start them: time with Batchwright stopped proves nothing.
        watched = ready.filter(host__heartbeat_at__gte=timezone.now() - _FRESH).exists()
        starting = pool.replicas.filter(state__in=["loading", "profiling"]).exists()
        overdue = watched and not starting and waited_s > pool.setting.start_grace_s
        if len(failed) < _FAILED_STARTS and not overdue:
            return False
        cause = failed[0].detail if failed else "no device took it in time"
        if change.rolled_back_at:
            raise TargetError(f"The old value is set, but its replica cannot start: {cause}")
        self.write(change, change.from_value)
        dedicated.close_unused(self.pool)
        raise TargetError(f"The old value is back, because a replica could not start: {cause}")

    def _no_effect(self, change: Change, status: PoolStatus) -> str:
        new = self.pool.setting
        if change.knob in ("timeout_floor_ms", "batch_timeout_ms"):
            if _waits_ms(new) == _waits_ms(replace(new, **{change.knob: change.from_value})):
                return "It has no effect on serving: batches wait as long as they did before."
        elif change.knob == "max_replicas":
            recent = PoolWindow.objects.filter(
                pool=self.pool, start__gte=timezone.now() - _CAP_LOOKBACK
            )
            peak = max(recent.aggregate(n=Max("replicas"))["n"] or 0, status.wanted_replicas)
            lower_cap = min(change.from_value, change.to_value)
            if peak < lower_cap or (peak == lower_cap and not _is_in_breach(self.pool)):
                return f"It has no effect on serving: the pool has needed at most {peak} replicas."
        return ""


def _waits_ms(knobs: Knobs) -> list[float]:
    timeouts = [knobs.batch_timeout_ms, *knobs.tenant_timeouts_ms.values()]
    return [max(timeout, knobs.timeout_floor_ms) for timeout in timeouts]


def _is_in_breach(pool: Pool) -> bool:
    past, now = Past.of(pool), timezone.now()
    recent = past.period(window_start(now - _CAP_LOOKBACK), now, with_arrivals=False)
    return bool(past.outcome(recent).breached)
