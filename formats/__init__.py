"""The built-in format adapters, installed as `ckpttool.formats`."""
