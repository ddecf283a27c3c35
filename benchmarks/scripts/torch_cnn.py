"""Stacked convolutions under SGD with momentum."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

model = nn.Sequential()
for before, after in ((3, 32), (32, 64), (64, 128)):
    model.extend([nn.Conv2d(before, after, 3, padding=1), nn.ReLU()])
    model.extend([nn.Conv2d(after, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)])
model.extend([nn.Flatten(), nn.Dropout(), nn.Linear(128 * 8 * 8, 10)])
inputs, labels = torch.randn(96, 3, 64, 64), torch.randint(10, (96,))
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 32):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    loss.backward()
    optimizer.step()
    print(loss.item())
