"""A bar chart of ratios, as SVG."""

_COLOURS = ["#2f6fdb", "#e08a1e"]
_FONT = 'font-family="sans-serif" font-size="13"'
_LEFT, _WIDTH, _BAR, _GAP, _TOP = 130, 520, 16, 14, 56


def bar_chart(title: str, series: dict[str, dict[str, float]]) -> str:
    """Each series has a ratio for each row. A line marks 1."""
    rows = list(next(iter(series.values())))
    unit = _WIDTH / max(ratio for ratios in series.values() for ratio in ratios.values())
    step = len(series) * _BAR + _GAP
    height = _TOP + len(rows) * step + _GAP
    shapes = [f'<text x="12" y="22" font-weight="bold">{title}</text>']
    for number, row in enumerate(rows):
        shapes.append(
            f'<text x="{_LEFT - 8}" y="{_TOP + number * step + step // 2 - 2}" text-anchor="end">{row}</text>'
        )
    for index, (name, ratios) in enumerate(series.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        shapes.append(f'<text x="{_LEFT + 110 * index}" y="44" fill="{colour}">■ {name}</text>')
        for number, ratio in enumerate(ratios.values()):
            top, length = _TOP + number * step + index * _BAR, round(ratio * unit)
            shapes.append(f'<rect x="{_LEFT}" y="{top}" width="{length}" height="{_BAR - 2}" fill="{colour}"/>')
            shapes.append(f'<text x="{_LEFT + max(length, round(unit)) + 6}" y="{top + 12}">{ratio:.2f}</text>')
    level = round(_LEFT + unit)
    shapes.append(f'<path d="M{level} {_TOP - 4}V{height - 20}" stroke="#222" stroke-dasharray="3"/>')
    shapes.append(f'<text x="{level}" y="{height - 6}" text-anchor="middle">level</text>')
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 710 {height}" width="710" {_FONT}>'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])
