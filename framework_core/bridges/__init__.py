"""Stock PaddlePaddle and stock PyTorch on any plugin: `paddle.register` and `torch.register`."""
