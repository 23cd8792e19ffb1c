"""Gets and puts on CUDA tensors. Nothing here imports torch unless the caller has."""
