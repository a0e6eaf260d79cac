"""A node answers the server from the file that its node config names."""

from flwr.app import Context

from torch_spahm.strategies import Shared, client_app
from torch_spahm.tables import TableClient


def train(context: Context, shared: Shared) -> TableClient:
    config = {key: str(value) for key, value in context.node_config.items()}
    if "data" not in config:
        raise ValueError("""Start this SuperNode with --node-config "data='/path/to/site.csv'".""")
    return TableClient(
        config["data"],
        config.get("client-id"),
        date_order=config.get("date-order"),
        decimal=config.get("decimal"),
        sheet=config.get("sheet"),
        out=config.get("out"),
        scores=config.get("scores"),
    )


app = client_app(train)
