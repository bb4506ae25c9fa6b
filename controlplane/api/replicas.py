"""A pool's replicas."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from controlplane.api.fields import Moment
from controlplane.api.pools import PoolPartRoutes
from workers.models import Replica


class ReplicaSerializer(serializers.Serializer):
    """One process that holds a pool's model on one device."""

    id = serializers.IntegerField()
    state = serializers.ChoiceField(Replica.State.values)
    detail = serializers.CharField(allow_blank=True, help_text="Its progress, or why it failed.")
    host = serializers.CharField(source="host.name")
    device = serializers.CharField(allow_blank=True)
    pid = serializers.IntegerField(allow_null=True)
    model_version = serializers.CharField()
    started_at = Moment()
    ready_at = Moment(allow_null=True)
    ended_at = Moment(allow_null=True)


class ReplicaQuery(serializers.Serializer):
    ended = serializers.BooleanField(default=False, help_text="List those that have ended instead.")


class ReplicaRoutes(PoolPartRoutes):
    serializer_class = ReplicaSerializer

    @extend_schema(parameters=[ReplicaQuery], responses=ReplicaSerializer(many=True))
    @action(["get"], detail=True)
    def replicas(self, request: Request, slug: str) -> Response:
        """The pool's replicas, newest first."""
        ended = self.query(ReplicaQuery)["ended"]
        replicas = self.get_object().replicas.filter(ended_at__isnull=not ended)
        return self.show_page(replicas.select_related("host").order_by("-id"))
