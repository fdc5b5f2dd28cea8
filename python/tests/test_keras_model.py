"""A model from the installed Keras, which is Keras 2 in `make test-oldest`, through the command."""

import json

import tensorflow as tf

from tvm_sparse_ext.tools.cli import main

layers = tf.keras.layers


def test_a_keras_model_is_verified_saved_and_run(tmp_path, capfd):
    word, price = (
        tf.keras.Input((1,), dtype="string", name="word"),
        tf.keras.Input((1,), name="price"),
    )
    known = layers.Embedding(4, 8)(layers.StringLookup(vocabulary=["boat", "rain", "é"])(word))
    hashed = layers.Embedding(5000, 8)(layers.Hashing(5000)(word))
    features = layers.Concatenate()([layers.Flatten()(known + hashed), price / 0.1])
    scores = layers.Dense(3, "softmax")(layers.Dense(16, "relu")(features))
    tf.keras.Model([word, price], scores).export(str(tmp_path / "model"))
    request = {"inputs": {"word": ["rain", "é", "other"], "price": [0.5, 1.3, -2]}}
    (tmp_path / "in.json").write_text(json.dumps(request))
    model, compiled, inputs = (str(tmp_path / name) for name in ("model", "model.tvm", "in.json"))
    assert main(["verify", model, "--inputs", inputs]) == 0
    assert main(["compile", model, "-o", compiled]) == 0
    capfd.readouterr()
    assert main(["run", compiled, "--inputs", inputs]) == 0
    [rows] = json.loads(capfd.readouterr().out)["outputs"].values()
    assert [round(sum(row), 5) for row in rows] == [1, 1, 1]
