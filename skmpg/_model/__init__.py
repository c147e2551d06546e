"""The fitted state that ``predict`` uses. It does not import Keras or TensorFlow."""
