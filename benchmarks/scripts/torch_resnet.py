"""Residual blocks with batch normalisation and a depthwise convolution."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen = nn.Sequential(nn.Conv2d(32, 96, 1), nn.BatchNorm2d(96), nn.ReLU(inplace=True))
        self.mix = nn.Sequential(
            nn.Conv2d(96, 96, 3, padding=1, groups=96), nn.BatchNorm2d(96), nn.SiLU()
        )
        self.narrow = nn.Conv2d(96, 32, 1)

    def forward(self, x):
        return x + self.narrow(self.mix(self.widen(x)))


head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
model = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), Block(), Block(), Block(), *head)
inputs, labels = torch.randn(36, 3, 80, 80), torch.randint(10, (36,))
model.to(device)
optimizer = torch.optim.Adam(model.parameters())
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 12):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    loss.backward()
    optimizer.step()
    print(loss.item())
