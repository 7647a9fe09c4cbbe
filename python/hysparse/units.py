"""Numbers for people to read."""


def scaled(value: float, unit: str = "") -> str:
    """Three digits and a decimal prefix, such as 2.69 GB."""
    prefixes = ["", "k", "M", "G", "T", "P", "E"]
    while value >= 999.5 and len(prefixes) > 1:
        value, prefixes = value / 1000, prefixes[1:]
    digits = 4 if 10 <= value < 100 else 3
    return f"{value:.{digits}g} {prefixes[0]}{unit}".strip()
