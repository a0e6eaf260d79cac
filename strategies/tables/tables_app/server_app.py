"""The server agrees on the columns, fuses the nodes' models, and saves the result."""

from pathlib import Path

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from torch_spahm.strategies import SPAHMStrategy
from torch_spahm.tables import Report, TableAggregator

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    if not (folder := Path(str(config["output"]))).is_absolute():
        raise ValueError("""Say where to save the model: --run-config "output='/absolute/path'".""")
    folder.mkdir(parents=True, exist_ok=True)
    aggregator = TableAggregator(
        str(config["target"]) or None,
        features=names(config["features"]) or None,
        ignore=names(config["ignore"]),
        categorical=names(config["categorical"]),
        missing=names(config["missing"]),
        task=str(config["task"]) or None,
        holdout=float(config["holdout"]),
        time_column=str(config["time-column"]) or None,
        group_column=str(config["group-column"]) or None,
        max_inducing=int(config["max-inducing"]),
        seed=int(config["seed"]),
    )
    strategy = SPAHMStrategy(
        fraction_evaluate=0,
        min_available_nodes=int(config["min-nodes"]),
        aggregator=aggregator,
        deliver=False,
    )
    result = strategy.start(grid, ArrayRecord(), num_rounds=aggregator.num_rounds)
    report = Report.from_arrays(result.arrays)
    report.save(folder)
    (folder / "report.txt").write_text(f"{report}\n", encoding="utf-8")
    if report.scores:
        report.plot().savefig(folder / "sites.png")
    if report.model.target:
        report.plot_inputs().savefig(folder / "inputs.png")
    print(report)


def names(listed: object) -> list[str]:
    return [name.strip() for name in str(listed).split(",") if name.strip()]
