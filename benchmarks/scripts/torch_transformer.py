"""A small language model under AdamW."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

block = nn.TransformerEncoderLayer(192, 6, 768, batch_first=True)
model = nn.Sequential(
    nn.Embedding(4000, 192), nn.TransformerEncoder(block, 3), nn.Linear(192, 4000)
)
inputs = labels = torch.randint(4000, (48, 128))
model.to(device)
optimizer = torch.optim.AdamW(model.parameters())
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 16):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x.to(device)).flatten(0, 1), y.to(device).flatten())
    loss.backward()
    optimizer.step()
    print(loss.item())
