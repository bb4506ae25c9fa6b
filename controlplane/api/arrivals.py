"""A pool's recorded arrivals, as a trace."""

from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request

from controlplane.api.downloads import CSV, download
from controlplane.api.periods import PeriodQuery, last_hour_unless
from controlplane.api.pools import PoolPartRoutes
from controlplane.recorded import FORMATS, MAX_ARRIVALS, recorded_arrivals
from tuning.files.traces import write_trace

_MEDIA_TYPES = {"csv": CSV, "jsonl": "application/jsonl"}


class ArrivalQuery(PeriodQuery):
    format = serializers.ChoiceField(FORMATS, default="csv")
    limit = serializers.IntegerField(default=MAX_ARRIVALS, min_value=1, max_value=MAX_ARRIVALS)


class ArrivalRoutes(PoolPartRoutes):
    @extend_schema(
        parameters=[ArrivalQuery],
        responses={(200, kind): OpenApiTypes.BINARY for kind in _MEDIA_TYPES.values()},
    )
    @action(["get"], detail=True)
    def arrivals(self, request: Request, slug: str) -> HttpResponse:
        """The newest unbroken stretch of recorded arrivals, by default in the last hour."""
        pool, given = self.get_object(), self.query(ArrivalQuery)
        arrivals = recorded_arrivals(pool, *last_hour_unless(given), given["limit"])
        form = given["format"]
        return download(write_trace(arrivals, form), f"{slug}-arrivals.{form}", _MEDIA_TYPES[form])
