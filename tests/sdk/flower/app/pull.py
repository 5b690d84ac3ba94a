"""A whole Flower app, whose server keeps its state in gradwire."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from gradwire.flower import Strategy

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid, context):
    strategy = Strategy("pull", {"optimizer": {"name": "fedavgm", "momentum": 0.5}}, fraction_evaluate=0)
    strategy.start(grid, ArrayRecord({"w": Array(np.zeros(1))}), context.run_config["rounds"])


@client.train()
def train(message, context):
    w, target = message.content["arrays"]["w"].numpy(), context.node_config["target"]
    arrays, metrics = ArrayRecord({"w": Array((w + target) / 2)}), MetricRecord({"num-examples": target})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
