"""Time ternary layers, or whole models, beside dense ones and other low-bit kernels."""

import argparse
from dataclasses import asdict
from pathlib import Path

import torch

from bitlinear.benchmark import contenders, generation, plot, timing, workloads
from bitlinear.benchmark.results import HEADER, Results
from bitlinear.benchmark.runner import Runner
from bitlinear.benchmark.workloads import LayerFormat, Shape
from bitlinear.cli.output import add_json_option, output_path, write_json

_DEFAULT_MODEL = "bitnet-2b"
_DEFAULT_ROWS = {"cuda": [1, 16, 128, 2048], "cpu": [1, 16, 512]}
_DEFAULT_DTYPES = {"cuda": ["bfloat16"], "cpu": ["float32", "bfloat16"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--shapes", nargs="+", metavar="OUTxIN", help="such as 4096x11008")
    subject.add_argument(
        "--model",
        help="time the layer shapes of a folder, a hub id or a preset: "
        f"{', '.join(workloads.presets())} (default: {_DEFAULT_MODEL})",
    )
    subject.add_argument(
        "--from-json", type=Path, metavar="FILE", help="show or plot an earlier run, timing nothing"
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        type=int,
        help="input rows (default: 1 16 128 2048 on a GPU, 1 16 512 on the CPU)",
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        default=["b1", "b1-int8"],
        metavar="FORMAT",
        help="bBASES[gGROUP][-int8], such as b3g64 (default: b1 b1-int8)",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=contenders.NAMES,
        metavar="NAME",
        help=f"{', '.join(contenders.NAMES)} (default: all that can run; dense always does)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="of the input and the dense layer (default: bfloat16 on a GPU; on the CPU, "
        "whichever of float32 and bfloat16 makes the dense layer faster)",
    )
    whole = parser.add_argument_group("whole models")
    whole.add_argument(
        "--generate",
        action="store_true",
        help="time generation by --model, with random weights, beside transformers; --rows then "
        "counts sequences (default: 1 16)",
    )
    whole.add_argument(
        "--prompt-tokens",
        nargs="+",
        type=int,
        default=[64],
        metavar="N",
        help="the first length runs with each of --rows, the others with its first (default: 64)",
    )
    whole.add_argument("--new-tokens", type=int, default=256, metavar="N", help="(default: 256)")
    whole.add_argument(
        "--sample",
        action="store_true",
        help="with a temperature, top-k, top-p, min-p and a repetition penalty, not greedily",
    )
    whole.add_argument("--no-peers", action="store_true", help="leave transformers out")
    add_json_option(parser)
    parser.add_argument("--plot", type=output_path, metavar="FILE", help="a .png, .svg or .pdf")


def run(args: argparse.Namespace) -> None:
    if args.generate:
        _time_generation(args)
        return
    if args.plot:
        plot.check_can_plot(args.plot)
    if args.from_json:
        results = Results.read(args.from_json)
        print(results.machine, "", HEADER, *results.measurements, sep="\n")
    else:
        results = _measure(args)
    write_json(args.json, results.to_dict())
    print(f"\n{results.summary()}")
    if args.plot:
        plot.save_plot(results, args.plot)


def _measure(args: argparse.Namespace) -> Results:
    if args.rows and min(args.rows) < 1:
        raise ValueError(f"--rows must be positive, got {min(args.rows)}")
    formats = [LayerFormat.parse(text) for text in args.formats]
    model = None if args.shapes else args.model or _DEFAULT_MODEL
    shapes = (
        workloads.model_shapes(model) if model else dict.fromkeys(map(Shape.parse, args.shapes), 1)
    )
    clock = timing.clock_for(args.device)
    dtypes = [args.dtype] if args.dtype else _DEFAULT_DTYPES[clock.device.type]
    runner = Runner(
        clock,
        formats,
        args.rows or _DEFAULT_ROWS[clock.device.type],
        [getattr(torch, name) for name in dtypes],
        args.contenders,
        on_measurement=lambda measurement: print(measurement, flush=True),
    )
    print(runner.machine, "", HEADER, sep="\n", flush=True)
    return runner.run(shapes, model)


def _time_generation(args: argparse.Namespace) -> None:
    for name in ("shapes", "from_json", "contenders", "dtype", "plot"):
        if getattr(args, name):
            raise ValueError(f"--{name.replace('_', '-')} is for layers, not for --generate")
    batches, (prompt, *other_prompts) = args.rows or [1, 16], args.prompt_tokens
    if min(*batches, *args.prompt_tokens) < 1 or args.new_tokens < 2:
        raise ValueError("--rows and --prompt-tokens must be positive, and --new-tokens at least 2")
    requests = [(batch, prompt) for batch in batches]
    requests += [(batches[0], other) for other in other_prompts]
    formats = [LayerFormat.parse(text) for text in args.formats]
    device, model = timing.clock_for(args.device).device, args.model or _DEFAULT_MODEL
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{model} on {name}, torch {torch.__version__}", "", generation.HEADER, sep="\n")
    speeds = []
    for speed in generation.measure_generation(
        model, formats, requests, args.new_tokens, device, not args.no_peers, args.sample
    ):
        print(speed, flush=True)
        speeds.append(asdict(speed))
    write_json(args.json, {"model": model, "device": name, "generation": speeds})
