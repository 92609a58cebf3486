"""Commands that diagnose one node. `frontends.resp.handlers.diagnosis` executes them."""

from typing import Final

from tidelog_node.commands.declaration import declare_help, declare_local
from tidelog_node.commands.flags import ADMIN, READS_ALL_KEYS
from tidelog_node.commands.request import CommandSpec

MONITOR: Final = declare_local(
    "MONITOR", "Stream the commands that this node receives.", flags=ADMIN | READS_ALL_KEYS
)

SPECS: Final[list[CommandSpec]] = [
    MONITOR,
    declare_local(
        "SLOWLOG GET [count]",
        "Return this node's latest slow commands.",
        flags=ADMIN | READS_ALL_KEYS,
    ),
    declare_local("SLOWLOG LEN", "Count the entries of the slow log.", flags=ADMIN),
    declare_local("SLOWLOG RESET", "Clear the slow log.", flags=ADMIN),
    declare_help("SLOWLOG"),
    declare_local("LATENCY LATEST", "Return the latest spike of each event.", flags=ADMIN),
    declare_local("LATENCY HISTORY event", "Return the spikes of an event.", flags=ADMIN),
    declare_local("LATENCY RESET [event ...]", "Clear the spikes of events.", flags=ADMIN),
    declare_local(
        "LATENCY HISTOGRAM [command ...]", "Return cumulative latency histograms.", flags=ADMIN
    ),
    declare_local("LATENCY DOCTOR", "Summarize the spikes, with advice.", flags=ADMIN),
    declare_help("LATENCY"),
]
