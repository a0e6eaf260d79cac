import json
from pathlib import Path

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

from torch_spahm.strategies import SPAHMStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = SPAHMStrategy(min_available_nodes=3, fraction_evaluate=0)
    result = strategy.start(grid, ArrayRecord(), num_rounds=2, timeout=240)
    metrics = [dict(record) for record in result.train_metrics_clientapp.values()]
    Path(context.run_config["folder"], "metrics.json").write_text(json.dumps(metrics))
