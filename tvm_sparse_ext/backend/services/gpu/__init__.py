"""The part of the runtime library that runs a model on a GPU. It needs only NVIDIA's driver."""
