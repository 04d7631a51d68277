"""A bar chart as SVG."""

from html import escape


def bar_chart(title, values, highlight):
    top, height = max(values.values()), 50 + 30 * len(values)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" font-size="14"'
        ' font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="24" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (name, value) in enumerate(values.items()):
        y, width = 40 + 30 * row, round(420 * value / top)
        colour = "#1a7f37" if name == highlight else "#8c959f"
        parts += [
            f'<text x="165" y="{y + 16}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="175" y="{y}" width="{width}" height="22" fill="{colour}"/>',
            f'<text x="{183 + width}" y="{y + 16}">{value:,.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
