"""`torch.rgpu`, the device's counterpart of `torch.cuda`. `module.py` lists its names."""
