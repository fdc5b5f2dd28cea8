"""A server that speaks TensorFlow Serving's protocols. It needs the extra `serve`."""
