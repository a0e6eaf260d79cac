"""The server fuses the nodes' sparse GPs."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from torch_spahm import gp
from torch_spahm.strategies import SPAHMStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    mode = str(config["mode"])
    rounds = 0 if mode in ("paper", "posterior") else int(config["refinement-rounds"])
    aggregator = gp.GPAggregator(mode, refinement_rounds=rounds)
    strategy = SPAHMStrategy(min_available_nodes=int(config["min-nodes"]), aggregator=aggregator)
    result = strategy.start(grid, ArrayRecord(), num_rounds=aggregator.num_rounds)
    fused = gp.FusedGP.from_arrays(result.arrays)
    print(fused)
    if config["output"]:
        fused.save(str(config["output"]))
