"""POST /v1/{tenant}/{pool}/infer"""

from typing import Any

from workers.gateway.bodies import read_object, written
from workers.gateway.gateway import Gateway
from workers.gateway.http import Exchange
from workers.gateway.rejections import Rejection


def infer(gateway: Gateway, exchange: Exchange, tenant: str, pool_slug: str) -> None:
    account = gateway.account_of(exchange.bearer())
    if tenant != account.slug:
        raise Rejection("forbidden", f'This key is not one of tenant "{tenant[:100]}".')
    pool = gateway.pool_of(account, pool_slug)
    try:
        body = read_object(exchange.body)
        if "input" not in body:
            raise Rejection("bad_request", 'The body must be {"input": ...}.')
    except Rejection:
        pool.meter.count(account, "refused")
        raise

    def reply(outputs: list[Any] | Rejection) -> None:
        if isinstance(outputs, Rejection):
            exchange.reject(outputs)
        else:
            exchange.respond(200, written({"output": outputs[0]}))

    exchange.order = gateway.admit(account, pool, [body["input"]], len(exchange.body), reply)
