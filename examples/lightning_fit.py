"""Fits a small network with Lightning. Kill it at any moment, and run it again."""

import lightning
import torch

import gradwire.lightning


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def training_step(self, x, _):
        return (self.net(x) - x.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


torch.manual_seed(0)
module = Regression()
loader = torch.utils.data.DataLoader(torch.randn(256, 4), batch_size=32, shuffle=True)
callbacks = [gradwire.lightning.Callback("lightning-example")]
lightning.Trainer(max_epochs=10, callbacks=callbacks, logger=False, enable_checkpointing=False).fit(
    module, loader
)
print("sum of the weights:", sum(parameter.sum().item() for parameter in module.parameters()))
