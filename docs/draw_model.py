"""Draw the diagram in model.md."""

from pathlib import Path

import matplotlib.pyplot as plt

# The position and text of each box, and which boxes feed it.
BOXES = {
    "table": (0, 1, "Table\nnumbers, dates,\ncategories, text", []),
    "matrix": (1, 1, "1. Preprocessing\na wide matrix\nof numbers", ["table"]),
    "features": (2.05, 1, "2. Encoding\ntarget encoding,\nrobust scaling", ["matrix"]),
    "linear": (3, 0.4, "3. Linear model\nridge or GLM", ["features"]),
    "ensemble": (3.8, 1.6, "4. Ensemble\nmean and\nquantiles", ["features", "linear"]),
    "prediction": (4.9, 1, "5. Blending\nthe prediction", ["ensemble", "linear"]),
    "interval": (6.05, 1, "6. Calibration\nthe interval", ["prediction"]),
}

figure, ax = plt.subplots(figsize=(10, 2.3), layout="constrained")
ax.set(xlim=(-0.45, 6.55), ylim=(-0.05, 2.15))
ax.set_axis_off()
labels = {}
for name, (x, y, text, _) in BOXES.items():
    style = {"boxstyle": "round,pad=0.5", "facecolor": "#e8f0f8", "edgecolor": "#4878a8"}
    labels[name] = ax.text(x, y, text, ha="center", va="center", fontsize=9, bbox=style)
for name, (x, y, _, sources) in BOXES.items():
    for source in sources:
        ends = {"patchA": labels[source].get_bbox_patch(), "patchB": labels[name].get_bbox_patch()}
        ax.annotate("", (x, y), BOXES[source][:2], arrowprops={"arrowstyle": "->", **ends})
figure.savefig(Path(__file__).parent / "pictures" / "model.png", dpi=100)
