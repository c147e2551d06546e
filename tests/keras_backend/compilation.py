"""Detect a compilation from outside the package, through TensorFlow's public API."""

from unittest import mock

import tensorflow as tf


def fit_and_detect_compilation(model, X, y):
    """Fit ``model``, and return whether the fit traced a new training function."""
    compute_gradient = tf.GradientTape.gradient
    is_traced = []

    def record_gradient(*args, **kwargs):
        is_traced.append(tf.inside_function())
        return compute_gradient(*args, **kwargs)

    with mock.patch.object(tf.GradientTape, "gradient", record_gradient):
        model.fit(X, y)
    return any(is_traced)
