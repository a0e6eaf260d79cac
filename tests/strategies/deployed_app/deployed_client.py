"""A client written with Flower alone. Site 2 stalls in round 2, so that it can be killed there."""

import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message, context):
    folder, site = Path(context.run_config["folder"]), context.node_config["site"]
    server_round = message.content["config"]["server-round"]
    if (site, server_round) == (2, 2):
        (folder / "stalled").touch()
        time.sleep(600)
    atoms = Array(np.load(folder / f"upload-{site}-{server_round}.npy"))
    return Message(RecordDict({"arrays": ArrayRecord({"atoms": atoms})}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
    np.savez(
        Path(context.run_config["folder"], f"received-{context.node_config['site']}"), **arrays
    )
    return Message(RecordDict(), reply_to=message)
