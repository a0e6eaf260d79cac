"""The server fuses the nodes' mixtures, and refines the result."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from torch_spahm import mixtures
from torch_spahm.strategies import SPAHMStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    aggregator = mixtures.MixtureAggregator(int(config["refinement-rounds"]))
    strategy = SPAHMStrategy(min_available_nodes=int(config["min-nodes"]), aggregator=aggregator)
    result = strategy.start(grid, ArrayRecord(), num_rounds=aggregator.num_rounds)
    fused = mixtures.FusedMixture.from_arrays(result.arrays)
    means = result.arrays["atoms"].numpy()
    for mean, weight, count in zip(means, fused.model.weights_, fused.counts, strict=True):
        print(f"weight {weight:.2f}, held by {count}, at {mean.round(2)}")
    if config["output"]:
        fused.save(str(config["output"]))
