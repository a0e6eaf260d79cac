import json
from pathlib import Path

from deployed_client import STAGES
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

from torch_spahm import Fused
from torch_spahm.aggregation import Program
from torch_spahm.strategies import SPAHMStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    options = {"min_available_nodes": 3, "fraction_evaluate": 0, "deliver": False}
    strategy = SPAHMStrategy(aggregator=Program(STAGES), max_retries=0, **options)
    result = strategy.start(grid, ArrayRecord(), num_rounds=2, timeout=240)
    metrics = [dict(record) for record in result.train_metrics_clientapp.values()]
    Path(context.run_config["folder"], "metrics.json").write_text(json.dumps(metrics))
    Fused.from_arrays(result.arrays).save(Path(context.run_config["folder"], "fused"))
