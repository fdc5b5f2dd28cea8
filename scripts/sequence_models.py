"""Keras models that read raw text, or that have loops and convolutions over a sequence."""

import keras
import numpy as np
import tensorflow as tf
from workloads import Model

VOCABULARY, STEPS = 5000, 40
LETTERS = np.array(list("abcdefghijklmnopqrstuvwxyz"))
_rng = np.random.default_rng(0)
WORDS = np.array(["".join(_rng.choice(LETTERS, _rng.integers(2, 10))) for _ in range(VOCABULARY)])


def sentences(rng, batch):
    """Of 5 to 40 words, a few of them common, with capitals and punctuation."""

    def sentence():
        words = WORDS[(rng.zipf(1.2, rng.integers(5, STEPS)) - 1) % VOCABULARY]
        return " ".join(word + "," * (rng.random() < 0.1) for word in words).capitalize() + "."

    return {"x": tf.constant([sentence() for _ in range(batch)])}


def histories(rng, batch):
    """Ids, padded at their end with zeros."""
    ids = rng.integers(1, VOCABULARY, (batch, STEPS), "int32")
    return {"x": tf.constant(ids * (np.arange(STEPS) < rng.integers(5, STEPS + 1, (batch, 1))))}


def exporter(spec, layers):
    def export(path):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(spec.shape[1:], dtype=spec.dtype.name), *layers()])
        model.export(path, input_signature=[spec], verbose=False)

    return export


def vectorizer(**options):
    layer = keras.layers.TextVectorization(max_tokens=VOCABULARY, **options)
    layer.adapt(sentences(np.random.default_rng(1), 1000)["x"])
    return layer


def text_model(layers):
    return lambda: Model(exporter(tf.TensorSpec([None], "string", "x"), layers), sentences)


def history_model(layers):
    def whole():
        embedding = keras.layers.Embedding(VOCABULARY, 32, mask_zero=True)
        return [embedding, *layers(), keras.layers.Dense(10, "softmax")]

    return lambda: Model(exporter(tf.TensorSpec([None, None], "int32", "x"), whole), histories)


def embedded_text(*layers):
    return [vectorizer(), keras.layers.Embedding(VOCABULARY, 32), *layers, keras.layers.Dense(2)]


MODELS = {
    "text_mean": text_model(lambda: embedded_text(keras.layers.GlobalAveragePooling1D())),
    "text_tf_idf": text_model(
        lambda: [vectorizer(output_mode="tf_idf", ngrams=2), keras.layers.Dense(8)]
    ),
    "text_multi_hot": text_model(
        lambda: [vectorizer(output_mode="multi_hot"), keras.layers.Dense(8)]
    ),
    "text_conv": text_model(
        lambda: embedded_text(
            keras.layers.Conv1D(64, 5, padding="same", activation="relu"),
            keras.layers.GlobalMaxPooling1D(),
        )
    ),
    "gru": history_model(lambda: [keras.layers.GRU(64)]),
    "lstm": history_model(lambda: [keras.layers.LSTM(64)]),
    "bilstm_stack": history_model(
        lambda: [
            keras.layers.Bidirectional(keras.layers.LSTM(32, return_sequences=True)),
            keras.layers.LSTM(32),
        ]
    ),
}
