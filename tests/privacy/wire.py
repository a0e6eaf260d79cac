"""A federation as its server hears it."""

import numpy as np

from tests.strategies.federations import Network, run
from torch_spahm.aggregation import Program, Site, Sum
from torch_spahm.strategies import SPAHMStrategy, client_app

TOTAL = [Sum("total", statistics=lambda own, shared: {"sum": own}, finish=lambda _, total: total)]


class Wire(Network):
    """Keeps every reply by site. `loses(site, kind, round)` says which replies never arrive."""

    def __init__(self, clients, loses=lambda site, kind, server_round: False):
        app = client_app(lambda context, _: clients[context.node_config["partition-id"]])
        super().__init__(app, range(10, 10 + len(clients)))
        self.loses, self.heard = loses, [[] for _ in clients]

    def send_and_receive(self, messages, *, timeout=None):
        arrived = []
        for reply in super().send_and_receive(messages):
            site, about = reply.metadata.src_node_id - 10, reply.metadata
            self.heard[site].append(reply)
            if not self.loses(site, about.message_type, int(about.group_id)):
                arrived.append(reply)
        return arrived

    def run(self, aggregator, **options):
        strategy = SPAHMStrategy(aggregator=aggregator, fraction_evaluate=0, **options)
        return run(strategy, self, aggregator.num_rounds).arrays

    def arrays(self, site):
        records = (r.content.array_records for r in self.heard[site] if not r.has_error())
        return [(k, v.numpy()) for each in records for own in each.values() for k, v in own.items()]

    def text(self, site):
        reasons = [reply.error.reason for reply in self.heard[site] if reply.has_error()]
        packed = [v.tobytes().decode() for _, v in self.arrays(site) if v.dtype == np.uint8]
        return " ".join(reasons + packed)

    def shows(self, site, rows, tolerance=1e-6):
        """Count the rows, (N, D), whose values all stand in one array that the site sent."""
        floats = [v.ravel() for _, v in self.arrays(site) if v.dtype.kind == "f" and v.size]
        gaps = (abs(np.asarray(rows)[..., None] - values).min(2) for values in floats)
        return int(np.any([(gap < tolerance).all(1) for gap in gaps], 0).sum())


def adding(values, loses=lambda site, kind, server_round: False, policies=None, **options):
    policies = policies or [None] * len(values)
    sites = [Site(TOTAL, own, policy=p) for own, p in zip(values, policies, strict=True)]
    wire = Wire(sites, loses)
    return wire, wire.run(Program(TOTAL), **options)
