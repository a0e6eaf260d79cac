"""The server fuses the nodes' networks. It needs none of their code."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from torch_spahm import nn
from torch_spahm.strategies import SPAHMStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    aggregator = nn.NetworkAggregator(
        int(config["width"]) or None,
        training_rounds=int(config["training-rounds"]),
        refinement_rounds=int(config["refinement-rounds"]),
    )
    strategy = SPAHMStrategy(min_available_nodes=int(config["min-nodes"]), aggregator=aggregator)
    result = strategy.start(grid, ArrayRecord(), num_rounds=aggregator.num_rounds)
    fused = nn.FusedNetwork.from_arrays(result.arrays)
    print(f"Fused widths: {fused.widths}")
    if config["output"]:
        fused.save(str(config["output"]))
