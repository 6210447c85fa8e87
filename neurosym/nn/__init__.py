"""The losses and the layers, as plain `torch.nn.Module`s."""
