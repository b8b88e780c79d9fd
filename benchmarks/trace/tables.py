"""Markdown tables, printed as they are made."""


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def header(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")
