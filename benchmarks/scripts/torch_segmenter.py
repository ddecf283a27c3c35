"""An encoder and decoder with transposed convolutions."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

down = [
    nn.Conv2d(1, 32, 3, 2, 1),
    nn.GroupNorm(4, 32),
    nn.GELU(),
    nn.Conv2d(32, 64, 3, 2, 1),
    nn.GELU(),
]
up = [
    nn.ConvTranspose2d(64, 32, 4, 2, 1),
    nn.GELU(),
    nn.Upsample(scale_factor=2),
    nn.Conv2d(32, 5, 3, 1, 1),
]
model = nn.Sequential(*down, *up)
inputs, labels = torch.randn(24, 1, 128, 128), torch.randint(5, (24, 128, 128))
model.to(device)
optimizer = torch.optim.RMSprop(model.parameters())
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 8):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    loss.backward()
    optimizer.step()
    print(loss.item())
