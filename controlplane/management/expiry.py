"""The flags that `key` and `token` share."""

from argparse import ArgumentTypeError
from datetime import datetime, timedelta

from django.core.management import CommandParser
from django.utils import timezone

_MAX_DAYS = 36_500


def add_name_and_expiry(parser: CommandParser) -> None:
    parser.add_argument("--name", default="", help="what it is for")
    parser.add_argument(
        "--expires-in-days",
        dest="expires_at",
        type=_days_from_now,
        metavar="N",
        help="default: never",
    )


def _days_from_now(text: str) -> datetime:
    if not text.isdecimal() or not 0 < int(text) <= _MAX_DAYS:
        raise ArgumentTypeError(f'"{text}" is not a whole number from 1 to {_MAX_DAYS:,}.')
    return timezone.now() + timedelta(days=int(text))
