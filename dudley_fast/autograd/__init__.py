"""The torch.autograd Functions. Each is differentiable to every order."""
