"""The compiled model. It needs neither TensorFlow nor TVM's compiler."""
