"""TE and TIR computes in the style of TOPI. They know nothing of Relax or TensorFlow."""
