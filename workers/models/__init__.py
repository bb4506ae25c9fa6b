from workers.models.billing import BillingSettings, EngineerHours, Penalty
from workers.models.fleet import Beat, GatewayLease, Host, Share, TaskRun
from workers.models.job import Job, JobChunk
from workers.models.pool import Pool
from workers.models.price import FailurePrice, Price
from workers.models.replica import Hold, Replica, StoredProfile
from workers.models.rollup import (
    LoadRollup,
    RolledHold,
    Rollup,
    RollupState,
    SloRollup,
    SpendRollup,
    TrafficRollup,
)
from workers.models.slo import MAIN_SLO, Slo, TenantClass
from workers.models.sole_tenant import SoleTenant
from workers.models.standing import Standing
from workers.models.status import ArrivalChunk, PoolStatus
from workers.models.window import WINDOW_S, PoolWindow, TenantWindow

__all__ = [
    "MAIN_SLO",
    "WINDOW_S",
    "ArrivalChunk",
    "Beat",
    "BillingSettings",
    "EngineerHours",
    "FailurePrice",
    "GatewayLease",
    "Hold",
    "Host",
    "Job",
    "JobChunk",
    "LoadRollup",
    "Penalty",
    "Pool",
    "PoolStatus",
    "PoolWindow",
    "Price",
    "Replica",
    "RolledHold",
    "Rollup",
    "RollupState",
    "Share",
    "Slo",
    "SloRollup",
    "SoleTenant",
    "SpendRollup",
    "Standing",
    "StoredProfile",
    "TaskRun",
    "TenantClass",
    "TenantWindow",
    "TrafficRollup",
]
