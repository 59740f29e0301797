"""Measure packed versions of a model beside the original, int4 and GGUF: size, accuracy, speed."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.loading import usable_device
from bitlinear.checkpoints.storage.stored import MODEL_DTYPES
from bitlinear.cli import fit_options
from bitlinear.cli.output import add_json_option, output_path, write_json, write_text
from bitlinear.evaluation import page
from bitlinear.evaluation.comparison import compare
from bitlinear.evaluation.plan import Plan, Setting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the original: a folder, GGUF or hub id")
    parser.add_argument("packed", metavar="PACKED", nargs="*", help="packed folders to measure")
    add_json_option(parser)
    parser.add_argument("--html", type=output_path, metavar="FILE", help="also write a page here")

    group = parser.add_argument_group("what to try (with no PACKED, the default setting)")
    group.add_argument(
        "--setting",
        type=_setting,
        action="append",
        default=[],
        metavar="SPEC",
        help="default, or any of bases=N,group-size=G,activations=A,bits=B,"
        "embeddings=int8,rotate,calibrated; repeatable",
    )
    group.add_argument(
        "--bits",
        type=fit_options.bit_budget,
        action="extend",
        nargs="+",
        default=[],
        metavar="B",
        help="bit budgets to try; the same as --setting bits=B for each",
    )
    fit_options.add_calibration_option(group)
    fit_options.add_selection_options(group)
    group.add_argument(
        "--no-int4", action="store_true", help="leave out the int4, Q8_0 and Q5_1 baselines"
    )

    group = parser.add_argument_group("how to measure")
    data = group.add_mutually_exclusive_group()
    data.add_argument(
        "--text",
        type=fit_options.input_path,
        metavar="FILE",
        help="text to test on; without it a language model samples its own",
    )
    data.add_argument(
        "--inputs",
        type=fit_options.input_path,
        metavar="FILE",
        help="a .safetensors file of inputs, named as the model's arguments",
    )
    group.add_argument(
        "--windows",
        type=_at_least(1),
        default=Plan.windows,
        metavar="N",
        help="the most windows of 512 tokens to test on (default: %(default)s)",
    )
    group.add_argument("--prompt", default=Plan.prompt, help="for the sample output")
    group.add_argument(
        "--max-new-tokens",
        type=_at_least(0),
        default=Plan.new_tokens,
        metavar="N",
        help="the length of the sample output (default: %(default)s)",
    )
    group.add_argument("--device", help="default: the GPU if there is one")
    group.add_argument(
        "--dtype",
        choices=list(MODEL_DTYPES),
        help="default: float32 on the CPU, else the checkpoint's",
    )


def run(args: argparse.Namespace) -> None:
    if args.inputs is not None and args.inputs.suffix != ".safetensors":
        raise ValueError(f"--inputs takes a .safetensors file, got {args.inputs}")
    settings = args.setting + [Setting(bits=bits, calibrated=True) for bits in args.bits]
    if not settings and not args.packed:
        settings = [Setting()]
    if args.calibration is not None and not any(setting.calibrated for setting in settings):
        settings += [replace(setting, calibrated=True) for setting in settings or [Setting()]]
    comparison = compare(
        Plan(
            args.source,
            usable_device(args.device or fit_options.default_device()),
            packed=args.packed,
            settings=settings,
            int4=not args.no_int4,
            skip=args.skip,
            include=args.include,
            data=args.text or args.inputs,
            calibration=args.calibration,
            windows=args.windows,
            dtype=MODEL_DTYPES.get(args.dtype),
            prompt=args.prompt,
            new_tokens=args.max_new_tokens,
            announce=lambda step: print(step, file=sys.stderr, flush=True),
        )
    )
    write_json(args.json, comparison.to_dict())
    if args.html is not None:
        write_text(args.html, page.render(comparison))
    print(comparison)


def _setting(text: str) -> Setting:
    fields: dict[str, Any] = {}
    for part in text.split(","):
        match part.strip().replace("_", "-").split("="):
            case ["default"]:
                pass
            case ["calibrated" | "rotate" as name]:
                fields[name] = True
            case ["embeddings", "int8" as value]:
                fields["embeddings"] = value
            case ["bases", value]:
                fields["bases"] = fit_options.bases_choice(value)
            case ["group-size", value]:
                fields["group_size"] = fit_options.group_size_choice(value)
            case ["activations", value] if value in get_args(Activations):
                fields["activations"] = value
            case ["bits", value]:
                fields.update(bits=fit_options.bit_budget(value), calibrated=True)
            case _:
                raise argparse.ArgumentTypeError(
                    f"{part!r} is not default, bases=N, group-size=G, activations=float|int8, "
                    "bits=B, embeddings=int8, rotate or calibrated"
                )
    return Setting(**fields)


def _at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"expected a number from {lowest} up, got {text!r}")
        return int(text)

    return whole_number
