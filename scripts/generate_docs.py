"""`python -m scripts.generate_docs` writes the docs that are generated from the code."""

import json
from pathlib import Path

import click

from emcli.cli.commands import emcli
from emcli.results.format import make_json_schema
from emcli.spec.unsupported import TABLE

DOCS = Path(__file__).parent.parent / "docs"


def render_reference():
    top = click.Context(emcli, info_name="emcli", terminal_width=92, **emcli.context_settings)
    contexts = [
        top,
        *(click.Context(command, top, name) for name, command in emcli.commands.items()),
    ]
    parts = [f"## {c.command_path}\n\n```text\n{c.get_help()}\n```\n" for c in contexts]
    return "\n".join(["# Reference\n\nMade from `--help` by `make docs`.\n", *parts])


def render_unsupported():
    def render_cell(features):
        return ", ".join(f"`{name}`" if name.startswith("-") else name for name in features)

    lines = ["# Unsupported combinations", "", "Each ends with exit code 2. Made by `make docs`."]
    for title, rows in TABLE.items():
        lines += [
            "",
            f"## {title}",
            "",
            "| This | Is not supported with | Because |",
            "|---|---|---|",
        ]
        lines += [f"| {render_cell(a)} | {render_cell(b)} | {reason} |" for a, b, reason in rows]
    return "\n".join(lines) + "\n"


def render_pages():
    """Return the text of each generated file, by its path."""
    return {
        DOCS / "reference.md": render_reference(),
        DOCS / "unsupported.md": render_unsupported(),
        DOCS / "fit.schema.json": json.dumps(make_json_schema(), indent=2) + "\n",
    }


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text)
