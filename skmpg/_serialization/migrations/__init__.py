"""Frozen dict-to-dict functions. They import none of the classes that they describe."""
