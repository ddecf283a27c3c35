"""A wide dense network under Adam."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

model = nn.Sequential(
    nn.Linear(5000, 4000), nn.ReLU(), nn.Linear(4000, 500), nn.ReLU(), nn.Linear(500, 8)
)
inputs, labels = torch.randn(96, 5000), torch.randint(8, (96,))
model.to(device)
optimizer = torch.optim.Adam(model.parameters())
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 32):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    loss.backward()
    optimizer.step()
    print(loss.item())
