"""Alerts, their silences and their destinations."""

from typing import Any

from django.db.models import QuerySet
from django_filters import rest_framework as filters
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from controlplane.alerts import actions, listing
from controlplane.api.base import Routes
from controlplane.api.fields import Moment, Slug
from controlplane.api.saved import SavedBySlugRoutes
from controlplane.models import Alert, Destination, Silence
from tenants.access import Role


class AlertSerializer(serializers.Serializer):
    """One spell of one condition."""

    id = serializers.IntegerField()
    kind = serializers.ChoiceField(Alert.Kind.values)
    severity = serializers.ChoiceField(Alert.Severity.values)
    state = serializers.ChoiceField(listing.STATES)
    tenant = Slug(allow_null=True)
    pool = Slug(allow_null=True)
    title = serializers.CharField()
    detail = serializers.CharField(allow_blank=True)
    path = serializers.CharField(help_text="The page with its chart.")
    fired_at = Moment()
    ended_at = Moment(allow_null=True)


class AlertFilter(filters.FilterSet):
    state = filters.ChoiceFilter(choices=[(state, state) for state in listing.STATES])
    kind = filters.ChoiceFilter(choices=Alert.Kind.choices)
    severity = filters.ChoiceFilter(choices=Alert.Severity.choices)
    tenant = filters.CharFilter("tenant__slug")
    pool = filters.CharFilter("pool__slug")


class AlertRoutes(mixins.ListModelMixin, mixins.RetrieveModelMixin, Routes):
    """Alerts, newest first. The tenant role sees its own alone."""

    reads = Role.TENANT
    queryset = Alert.objects.none()
    serializer_class = AlertSerializer
    filterset_class = AlertFilter

    def get_queryset(self) -> QuerySet[Alert]:
        return listing.visible_alerts(self.actor)


class SilenceSerializer(serializers.Serializer):
    """Holds back the messages of the alerts that match all that it names."""

    id = serializers.IntegerField(read_only=True)
    kind = serializers.ChoiceField(Alert.Kind.values, required=False, allow_blank=True)
    tenant = Slug(required=False, allow_null=True)
    pool = Slug(required=False, allow_null=True)
    reason = serializers.CharField()
    duration_s = serializers.FloatField(write_only=True, help_text="Up to 31 days.")
    created_by = serializers.CharField(read_only=True)
    created_at = Moment(read_only=True)
    ends_at = Moment(read_only=True)


class SilenceRoutes(mixins.ListModelMixin, mixins.RetrieveModelMixin, Routes):
    """The silences in force."""

    writes = Role.OPERATOR
    queryset = Silence.objects.none()
    serializer_class = SilenceSerializer

    def get_queryset(self) -> QuerySet[Silence]:
        return listing.visible_silences(self.actor)

    def create(self, request: Request) -> Response:
        return self.show(actions.silence(request.data, by=self.actor), 201)

    def destroy(self, request: Request, pk: str) -> Response:
        """End it now."""
        actions.end_silence(self.get_object(), by=self.actor)
        return Response(status=204)


class DestinationSerializer(serializers.Serializer):
    """Where alerts' messages go."""

    slug = Slug()
    type = serializers.ChoiceField(Destination.Type.values)
    secret = serializers.CharField(
        help_text="The name of the secret that holds an Apprise URL, or a webhook's signing key."
    )
    url = serializers.CharField(required=False, allow_blank=True, help_text="For a webhook.")
    kinds = serializers.ListField(
        child=serializers.ChoiceField(Alert.Kind.values), required=False, help_text="Empty is all."
    )
    min_severity = serializers.ChoiceField(Alert.Severity.values, required=False)
    enabled = serializers.BooleanField(required=False)
    last_sent_at = Moment(read_only=True, allow_null=True)
    last_error = serializers.CharField(read_only=True, allow_null=True)


class DestinationRoutes(SavedBySlugRoutes):
    """Destinations."""

    reads = Role.ADMIN
    queryset = Destination.objects.none()
    serializer_class = DestinationSerializer

    def get_queryset(self) -> QuerySet[Destination]:
        return listing.visible_destinations(self.actor)

    def save(self, fields: dict[str, Any]) -> Destination:
        return actions.save_destination(fields, by=self.actor)

    def destroy(self, request: Request, slug: str) -> Response:
        actions.delete_destination(self.get_object(), by=self.actor)
        return Response(status=204)

    @extend_schema(request=None, responses={204: None})
    @action(["post"], detail=True)
    def test(self, request: Request, slug: str) -> Response:
        """Send a test message now. 409, with the reason, when it is not taken."""
        actions.try_destination(self.get_object(), by=self.actor)
        return Response(status=204)
