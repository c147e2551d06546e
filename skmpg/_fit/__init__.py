"""The steps of a fit, from validated data to a model. ``fit.py`` lists them in order."""
