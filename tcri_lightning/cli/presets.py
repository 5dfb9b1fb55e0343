"""`tcri presets`: the configurations that come with the package."""

import argparse
from pathlib import Path

from tcri_lightning.api.config.presets import presets
from tcri_lightning.cli import COMMANDS
from tcri_lightning.errors import require, unknown
from tcri_lightning.files import write_text


def main(arguments: list[str]) -> None:
    """List the presets, print one or copy it."""
    parser = argparse.ArgumentParser("tcri presets", description=COMMANDS["presets"])
    parser.add_argument("name", nargs="?", help="The preset to print.")
    parser.add_argument("--output", type=Path, help="A new file to copy it to.")
    options = parser.parse_args(arguments)
    texts = {name: path.read_text(encoding="utf-8") for name, path in presets().items()}
    if options.name is None:
        require(options.output is None, "Name the preset to copy.")
        for name, text in texts.items():
            print(f"{name:<16} {text.splitlines()[0].removeprefix('# ')}")
    elif options.name not in texts:
        raise unknown("preset", options.name, texts)
    elif options.output is None:
        print(texts[options.name], end="")
    else:
        require(not options.output.exists(), f"{options.output} exists. Choose another --output.")
        write_text(options.output, texts[options.name])
