"""An embedding and two recurrent layers."""

import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.judge = nn.Embedding(10_000, 128), nn.Linear(256, 4)
        self.read = nn.LSTM(128, 256, 2, batch_first=True)

    def forward(self, words):
        return self.judge(self.read(self.embed(words))[0][:, -1])


model = Reader()
inputs, labels = torch.randint(10_000, (192, 80)), torch.randint(4, (192,))
model.to(device)
optimizer = torch.optim.Adam(model.parameters())
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 64):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    loss.backward()
    optimizer.step()
    print(loss.item())
