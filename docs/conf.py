from skmpg import __version__

project = "skmpg"
release = __version__
copyright = "The skmpg authors"
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
html_theme = "furo"
myst_heading_anchors = 3
numpydoc_show_class_members = False
autodoc_typehints = "none"
