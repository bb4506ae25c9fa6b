from controlplane.models.alerts import Alert, Delivery, Destination, Silence

__all__ = ["Alert", "Delivery", "Destination", "Silence"]
