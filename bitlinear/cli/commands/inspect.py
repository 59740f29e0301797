"""Say what a checkpoint is and whether it packs without loss, from its headers alone."""

import argparse

from bitlinear.checkpoints.summary import summarise
from bitlinear.cli.output import add_json_option, write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder or a hub id")
    parser.add_argument("--layers", action="store_true", help="list every layer by name")
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    summary = summarise(args.source)
    print(summary.text(every_layer=args.layers))
    write_json(args.json, summary.to_dict())
