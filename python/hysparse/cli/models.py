"""`hysparse models`: what the engine can load."""

import json
from typing import Annotated

import typer

from hysparse import _native
from hysparse.cli.terminal import print_table


def models(as_json: Annotated[bool, typer.Option("--json", help="Print one object.")] = False) -> None:
    """List the supported model families, and the presets of `cost` and `bench`."""
    families = {family.model_type: family.models for family in _native.supported_families()}
    if as_json:
        print(json.dumps({"families": families, "presets": _native.preset_names()}))
        return
    print_table("Supported families", ["model_type", "Models"], families.items(), numbers=False)
    print(f"\nPresets, which have shapes and no weights: {', '.join(_native.preset_names())}")
