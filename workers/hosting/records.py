"""Write this host's Host, Replica and Hold rows."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from workers.hosting.desired import Desired
from workers.hosting.devices import Device
from workers.hosting.process import ReplicaProcess
from workers.models import Hold, Host, Replica

HEARTBEAT_S = 1
ENDED_REPLICAS_KEPT = timedelta(days=7)


class Records:
    """What cannot be written now is written by a later call, so an outage loses no hold."""

    def __init__(self, host_name: str, devices: Sequence[Device]) -> None:
        with transaction.atomic():
            self._host, _ = Host.objects.update_or_create(
                name=host_name,
                defaults={"devices": [asdict(d) for d in devices], "heartbeat_at": timezone.now()},
            )
            self._close_leftovers()
        self._written: dict[ReplicaProcess, tuple[int, dict[str, Any]]] = {}
        self._refusals: dict[int, tuple[int, str]] = {}
        self._heartbeat_due = 0.0

    def write(self, processes: Sequence[ReplicaProcess]) -> None:
        """An ended process needs to be passed only once."""
        changed = [p for p in processes if self._written.get(p, (0, None))[1] != _fields(p)]
        if not changed and time.monotonic() < self._heartbeat_due:
            return
        with transaction.atomic():
            written = self._written | {p: (self._save(p), _fields(p)) for p in changed}
            alive = {p: row for p, row in written.items() if not p.ended_at}
            now = timezone.now()
            ids = [replica_id for replica_id, _ in alive.values()]
            Hold.objects.filter(replica__in=ids, end__lt=now).update(end=now)
            Host.objects.filter(pk=self._host.pk).update(heartbeat_at=now)
        self._written, self._heartbeat_due = alive, time.monotonic() + HEARTBEAT_S

    def write_refusals(self, reasons: Mapping[int, str], desired: Mapping[int, Desired]) -> None:
        """A failed replica that never held a device stands for a pool's refusal while it lasts."""
        self._refusals = {pool: row for pool, row in self._refusals.items() if pool in reasons}
        for pool_id, reason in reasons.items():
            replica_id, written = self._refusals.get(pool_id, (None, ""))
            if reason != written:
                now = timezone.now()
                row = Replica(replica_id, pool_id=pool_id, host=self._host, detail=reason)
                row.state, row.started_at, row.ended_at = Replica.State.FAILED, now, now
                row.model_version = desired[pool_id].model_version
                row.save()
                self._refusals[pool_id] = row.pk, reason

    def _save(self, process: ReplicaProcess) -> int:
        if process in self._written:
            replica_id = self._written[process][0]
            Replica.objects.filter(pk=replica_id).update(**_fields(process))
        else:
            replica_id = self._create(process)
        if process.ended_at:
            Hold.objects.filter(replica=replica_id, end__lt=process.ended_at).update(
                end=process.ended_at
            )
            long_ago = process.ended_at - ENDED_REPLICAS_KEPT
            Replica.objects.filter(pool=process.pool_id, ended_at__lt=long_ago).delete()
        return replica_id

    def _create(self, process: ReplicaProcess) -> int:
        device = process.device
        replica = Replica.objects.create(
            pool_id=process.pool_id,
            host=self._host,
            model_version=process.model_version,
            device=device.name,
            pid=process.pid,
            started_at=process.started_at,
            **_fields(process),
        )
        Hold.objects.create(
            pool_id=process.pool_id,
            replica=replica,
            host=self._host,
            device=f"{self._host.pk}/{device.name if device.is_gpu else f'cpu-{replica.pk}'}",
            device_type=device.device_type,
            start=process.started_at,
            end=process.started_at,
        )
        return replica.pk

    def _close_leftovers(self) -> None:
        """Replicas die with their worker, so the last run's ended at their last heartbeat."""
        for replica in Replica.objects.filter(host=self._host, ended_at=None):
            hold = Hold.objects.filter(replica=replica).first()
            replica.ended_at = hold.end if hold else replica.started_at
            replica.state, replica.detail = Replica.State.STOPPED, "Its worker ended abruptly."
            replica.save()


def _fields(process: ReplicaProcess) -> dict[str, Any]:
    return {
        "state": process.state,
        "detail": process.detail.encode(errors="replace").decode().replace("\0", ""),
        "ready_at": process.ready_at,
        "ended_at": process.ended_at,
    }
