"""Watch attention in a plain PyTorch loop, and roll back on an alarm: python examples/plain_loop.py"""

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import stabilizer

model = nn.Sequential(
    nn.Embedding(16, 32),
    nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=True),
    nn.Linear(32, 16),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with SummaryWriter() as writer:
    monitor = stabilizer.AttentionMonitor(
        model, optimizer=optimizer, writer=writer, on_collapse="rescue", total_steps=101
    )
    for step in range(101):
        tokens = torch.randint(16, (16, 12))
        with monitor.watch(step):
            loss = nn.functional.cross_entropy(model(tokens).mT, tokens.amax(1, keepdim=True) - tokens)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.update(step, loss=loss)
        if monitor.should_stop:
            break
        if step % 50 == 0 and monitor.healthy:
            torch.save(model.state_dict(), f"{writer.log_dir}/model.pt")
    monitor.close()

assert monitor.latest is not None
for name, stats in monitor.latest.layers.items():
    print(name, "entropy by head:", stats.entropy)
print("Events:", monitor.events)
print("Curves: tensorboard --logdir runs")
