"""Every worker and beat is killed while a change is in each of its states."""

from collections import Counter
from collections.abc import Iterator

from benchmarks.chaos import network
from benchmarks.chaos.report import Claim, Row
from benchmarks.chaos.site import POOL, Site

_ENDS = ("kept", "inconclusive", "rolled_back", "failed", "expired", "rejected")


def tuner(site: Site) -> Iterator[Row]:
    states = ("proposed", "applying", "observing", "rolling_back")
    claims = [_killed_in(site, state, to) for to, state in enumerate(states, start=5)]
    must_hold = "The change ends once, and the live knob matches the record"
    yield Row("The tuner killed in each state of a change", must_hold, claims)


def _killed_in(site: Site, state: str, to: int) -> Claim:
    fleet, api = site.fleet, site.fleet.api()
    with site.client.load():
        proposal = api.post("changes/", json={"pool": POOL, "knob": "max_batch", "to": to})
        number = proposal.raise_for_status().json()["id"]

        def act(verb: str) -> None:
            body = {"waive": "A chaos run."} if verb == "approve" else {}
            api.post(f"changes/{number}/{verb}/", json=body).raise_for_status()

        if state != "proposed":
            act("approve")
        if state in ("observing", "rolling_back"):
            fleet.wait_state(number, "observing")
        if state == "rolling_back":
            act("revert")
        fleet.kill("beat-1", "beat-2", *network.HOSTS)
        killed_in = fleet.get(f"changes/{number}/")["state"]
        site.settle()
        if state == "proposed":
            act("approve")
        change = fleet.wait_state(number, *_ENDS, timeout_s=180)
    entries = fleet.get("audit/", subject=f"change:{number}")["results"]
    moves = Counter(entry["action"].removeprefix("change.") for entry in entries)
    is_once = max(moves.values()) == 1 and sum(moves[end] for end in _ENDS) == 1
    recorded = change["to" if change["state"] in ("kept", "inconclusive") else "from"]
    stored, live = fleet.get(f"pools/{POOL}/")["knobs"]["max_batch"], site.client.largest_batch()
    ending = f"{change['state']} {'once' if is_once else dict(moves)}"
    return Claim(
        killed_in == state and is_once and recorded == stored == live,
        f"in `{killed_in}`: {ending.replace('_', ' ')}, record {recorded}, live {live}",
    )
