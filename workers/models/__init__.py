from workers.models.pool import Pool
from workers.models.price import Price
from workers.models.replica import Hold, Host, Replica, StoredProfile
from workers.models.status import ArrivalChunk, PoolStatus
from workers.models.window import WINDOW_S, PoolWindow, TenantWindow

__all__ = [
    "WINDOW_S",
    "ArrivalChunk",
    "Hold",
    "Host",
    "Pool",
    "PoolStatus",
    "PoolWindow",
    "Price",
    "Replica",
    "StoredProfile",
    "TenantWindow",
]
