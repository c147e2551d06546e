"""Run the examples, and update the pictures that the README and the docs link to.

python docs/make_pictures.py [EXAMPLE ...]
"""

import contextlib
import re
import runpy
import sys
import tempfile
from pathlib import Path

import matplotlib
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
PALETTE_SIZE = 64  # Enough colors for a plot, at a third of the file size.


def find_linked_pictures():
    """Return the path of each linked picture, keyed by its file name."""
    paths = {}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([\w/]+\.png)\)", page.read_text()):
            paths[Path(link).name] = page.parent / link
    return paths


def find_examples(picture_names):
    """Return the names of the examples whose source names one of these pictures."""
    stems = [Path(name).stem for name in picture_names]
    pattern = re.compile(rf"""["'/]({"|".join(stems)})(\.png)?["']""")
    return sorted(path.stem for path in EXAMPLES.glob("*.py") if pattern.search(path.read_text()))


if __name__ == "__main__":
    matplotlib.use("Agg")
    sys.path.insert(0, str(EXAMPLES))
    pictures = find_linked_pictures()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in sys.argv[1:] or find_examples(pictures):
            runpy.run_path(str(EXAMPLES / f"{name}.py"))
        for name, destination in pictures.items():
            source = Path("output", name)
            if source.exists():
                image = Image.open(source).convert("RGB").quantize(PALETTE_SIZE)
                image.save(destination, optimize=True)
