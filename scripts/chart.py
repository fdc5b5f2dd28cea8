"""Draws the speed-ups of whole models as an SVG."""

import math
from xml.sax.saxutils import escape

COLOURS = ["#0072b2", "#009e73", "#e69f00", "#cc79a7"]
LEFT, WIDTH, TOP, ROW = 150, 520, 56, 20
TICKS = [1, 2, 5, 10, 20, 50, 100, 200]


def _x(ratio):
    return round(LEFT + WIDTH * math.log(min(max(ratio, 0.5), 256) / 0.5, 512), 1)


def _text(x, y, text, anchor="middle"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def speedup_chart(cells):
    """A row for each model, a dot for each batch size, on a logarithmic scale."""
    models, batches = (list(dict.fromkeys(c[key] for c in cells)) for key in ("model", "batch"))
    colours = dict(zip(batches, COLOURS * len(batches), strict=False))
    bottom = TOP + ROW * len(models)
    parts = [_text(LEFT + WIDTH / 2, 18, "Times faster than TensorFlow's cheapest call")]
    for place, batch in enumerate(batches):
        x = LEFT + 70 + 105 * place
        parts.append(f'<circle cx="{x}" cy="34" r="4" fill="{colours[batch]}"/>')
        parts.append(_text(x + 9, 38, f"batch {batch}", "start"))
    for tick in TICKS:
        parts.append(f'<path d="M{_x(tick)} {TOP - 8}V{bottom - 8}" stroke="#ccc"/>')
        parts.append(_text(_x(tick), bottom + 8, f"{tick}x"))
    parts += [_text(LEFT, TOP + 4 + ROW * i, name, "end") for i, name in enumerate(models)]
    for cell in cells:
        x, y = _x(cell["TensorFlow"] / cell["tvm-sparse"]), TOP + ROW * models.index(cell["model"])
        parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{colours[cell["batch"]]}"/>')
    size = f'width="{LEFT + WIDTH + 20}" height="{bottom + 20}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
