"""Build, validate, train and serialize a user model: the ``model`` parameter's Keras model."""
