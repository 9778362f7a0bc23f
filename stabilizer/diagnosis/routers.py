"""The routers in a log. Their warnings open no incident, and their scalars say whether one stands."""

from ..detect import RouterWatch
from ..records import Event
from .runs import RunLog


def collapsed_routers(run: RunLog) -> tuple[list[str], list[str]]:
    """Return the routers that end collapsed, and the warnings that name them."""
    watch, spreads = RouterWatch(), run.series_with_prefix("router_spread/")
    steps = sorted({step for series in spreads.values() for step in series})
    events = [
        event
        for step in steps
        for event in watch.update(step, {name: s[step] for name, s in spreads.items() if step in s})
    ]
    latest = {name: event.message for event in events for name in event.layers if name in watch.collapsed}
    return watch.collapsed, list(dict.fromkeys(latest.values()))


def is_about_routers(event: Event, run: RunLog) -> bool:
    return bool(event.layers) and all(f"router_spread/{name}" in run.series for name in event.layers)
