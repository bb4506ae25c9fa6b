"""A pool's replicas, and the hosts that run them."""

from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from controlplane.api.base import Input, Routes
from controlplane.api.fields import Moment, Switch
from controlplane.api.pools import PoolPartRoutes
from workers.billing.prices import set_always_paid
from workers.models import Host, Replica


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


class HostSerializer(Input):
    """A machine whose worker runs replicas."""

    id = serializers.IntegerField(read_only=True)
    name = serializers.CharField(read_only=True)
    devices = serializers.ListField(read_only=True)
    heartbeat_at = Moment(read_only=True)
    always_paid = Switch(help_text="Freeing its devices is spare capacity, and not a saving.")


class HostRoutes(mixins.ListModelMixin, mixins.RetrieveModelMixin, Routes):
    """Hosts."""

    queryset = Host.objects.order_by("name")
    serializer_class = HostSerializer

    def partial_update(self, request: Request, pk: str) -> Response:
        host = self.get_object()
        if given := self.body(HostSerializer):
            set_always_paid(host, given["always_paid"], by=self.actor)
        return self.show(host)
