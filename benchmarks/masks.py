"""What masks add to one sum through Flower's messages, in CPU time and in bytes.

    python benchmarks/masks.py --sites 5 50 200

The default size is that of a GP's sums at 300 points. The sites run in turn, in this process.
"""

import argparse
import time

import numpy as np

from torch_spahm import Policy
from torch_spahm.aggregation import Program, Site, Sum
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

STAGES = [Sum("total", statistics=lambda own, shared: {"sum": own}, finish=lambda _, total: total)]


def measure(count, values, policy):
    """Return the CPU seconds of all the sites and the server, and the bytes that one site sent."""
    sent = []

    def weigh(message, context, call_next):
        reply = call_next(message, context)
        records = (*reply.content.array_records.values(), *reply.content.config_records.values())
        sent.extend(record.count_bytes() for record in records)
        return reply

    app = client_app(lambda *_: Site(STAGES, values, policy=policy), mods=[weigh])
    strategy = SPAHMStrategy(aggregator=Program(STAGES), fraction_evaluate=0, deliver=False)
    started = time.process_time()
    simulate(strategy, app, count)
    return time.process_time() - started, sum(sent) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, nargs="+", default=[5, 50, 200])
    parser.add_argument("--size", type=int, default=45_452, help="the numbers that a site adds")
    options = parser.parse_args()
    values = np.random.default_rng(0).normal(size=options.size)
    measure(2, values, Policy())  # the imports
    print("sites  ms a site, open  masked  kB a site, open  masked")
    for count in options.sites:
        (plain, few), (masked, more) = (
            measure(count, values, p) for p in (Policy.open(), Policy())
        )
        times, sizes = (1e3 * plain / count, 1e3 * masked / count), (few / 1e3, more / 1e3)
        print("{:5}  {:15.1f}  {:6.1f}  {:15.0f}  {:6.0f}".format(count, *times, *sizes))


if __name__ == "__main__":
    main()
