"""The server's time and memory per round, with many simulated clients.

    python benchmarks/federation.py --clients 1000

Clients run in the same process, so only the strategy's own calls are timed. Memory is the whole
process's peak, clients included, and so an upper bound on the server's.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections import defaultdict

import numpy as np
from rich.console import Console
from rich.table import Table

from torch_spahm.strategies import SPAHMStrategy, client_app, simulate


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


class TimedStrategy(SPAHMStrategy):
    def __init__(self, **options):
        super().__init__(**options)
        self.seconds = defaultdict(float)
        self.peaks = {}
        for step in ("configure", "aggregate"):
            for kind in ("train", "evaluate"):
                setattr(self, f"{step}_{kind}", self._timed(getattr(self, f"{step}_{kind}")))

    def _timed(self, method):
        def timed(server_round, *arguments):
            wall, cpu = time.perf_counter(), time.process_time()
            returned = method(server_round, *arguments)
            self.seconds[server_round, "wall"] += time.perf_counter() - wall
            self.seconds[server_round, "cpu"] += time.process_time() - cpu
            self.peaks[server_round] = peak_megabytes()
            return returned

        return timed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--global-atoms", type=int, default=200)
    parser.add_argument("--local-atoms", type=int, default=20)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--checkpoint", action="store_true", help="write one after every round")
    args = parser.parse_args()

    truth = np.random.default_rng(0).normal(size=(args.global_atoms, args.width))

    def train(context, shared):
        client = context.node_config["partition-id"]
        held = np.random.default_rng([1, client]).permutation(len(truth))[: args.local_atoms]
        noise = np.random.default_rng([2, client, shared.config["server-round"]])
        return noise.normal(truth[held], 0.1)

    before = peak_megabytes()
    with tempfile.TemporaryDirectory() as folder:
        strategy = TimedStrategy(checkpoint_dir=folder if args.checkpoint else None)
        result = simulate(strategy, client_app(train), args.clients, num_rounds=args.rounds)

    table = Table(
        *("Round", "Fused atoms", "Server s", "Server CPU s", "Peak MB", "kB up", "kB down"),
        title=f"{args.clients} clients, each with {args.local_atoms} of {len(truth)} atoms",
        caption=f"Bytes are per client. The process took {before:.0f} MB before the first round.",
    )
    for server_round, metrics in result.train_metrics_clientapp.items():
        table.add_row(
            str(server_round),
            str(metrics["num-atoms"]),
            f"{strategy.seconds[server_round, 'wall']:.2f}",
            f"{strategy.seconds[server_round, 'cpu']:.2f}",
            f"{strategy.peaks[server_round]:.0f}",
            f"{metrics['upload-bytes'] / 1e3:.1f}",
            f"{metrics['download-bytes'] / 1e3:.1f}",
        )
    Console().print(table)


if __name__ == "__main__":
    main()
