"""The `torch.distributed` back end, which `turnout.distributed` registers."""
