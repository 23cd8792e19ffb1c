"""Gets and puts on CUDA tensors, on a GPU if there is one. Run by `make test-devices`."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
