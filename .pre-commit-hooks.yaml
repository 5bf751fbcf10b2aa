- id: ckpttool-validate
  name: validate checkpoints
  description: Check that committed checkpoint files are whole and hold no NaN or unsafe pickle.
  entry: ckpttool validate
  language: python
  files: \.(safetensors|pt|pth|pth\.tar|ckpt|h5|hdf5|keras)$
  require_serial: true
