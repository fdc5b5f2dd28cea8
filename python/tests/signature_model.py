"""A model with two signatures that read one table."""

import numpy as np
import tensorflow as tf

IDS = [[3, 7], [999, 0], [5, 5]]
TABLE_BYTES = 1000 * 16 * 4


def save_two_heads(folder, bias=0.0):
    root, random = tf.Module(), np.random.default_rng(0)
    root.table = tf.Variable(random.normal(size=[1000, 16]).astype("float32"))
    root.heads = [tf.Variable(random.normal(size=[16, 8]).astype("float32")) for _ in range(2)]
    root.bias = tf.Variable(np.full(8, bias, "float32"))

    def signature(head):
        @tf.function(input_signature=[tf.TensorSpec([None, 2], tf.int64, "ids")])
        def serve(ids):
            pooled = tf.reduce_sum(tf.gather(root.table, ids), 1, name="pooled")
            hidden = tf.nn.bias_add(pooled @ head, root.bias, name="biased")
            return {"score": tf.reduce_mean(tf.tanh(hidden, name="squashed"), 1)}

        return serve

    ctr, cvr = map(signature, root.heads)
    tf.saved_model.save(root, str(folder), {"serving_default": ctr, "cvr": cvr})
    return folder


def expected(folder, key="serving_default", ids=IDS):
    loaded = tf.saved_model.load(str(folder))
    return {"score": loaded.signatures[key](ids=tf.constant(ids, tf.int64))["score"].numpy()}
