"""The `ntcompile` command."""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import functools
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ntcompile.errors import UsageError
from ntcompile.explain import explain
from ntcompile.loading import from_pretrained
from ntcompile.tools.bench import output
from ntcompile.tools.bench.compare import Case
from ntcompile.tools.bench.contender import inductor, ntops
from ntcompile.tools.bench.jobs import Job
from ntcompile.tools.bench.serving import ServingCase
from ntcompile.tools.bench.workloads import Decode, Generate, Prefill, Workload
from ntcompile.tools.models import blame_the_model, load_config, load_model
from ntcompile.tools.quantize import FORMATS, quantize

_DTYPES = ("bfloat16", "float16", "float32")
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_WORKLOADS = ("decode", "prefill", "generate", "serve", "mixed")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (UsageError, ImportError, OSError, torch.OutOfMemoryError) as error:
        print(f"ntcompile: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _temperature(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")


def _parser() -> argparse.ArgumentParser:
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", help="a hub name, a folder, or a config.json for random weights")
    model.add_argument("--dtype", choices=_DTYPES, default="bfloat16")
    model.add_argument("--attention", choices=("sdpa", "eager"), help="the model's implementation")
    model.add_argument("--quantize", choices=FORMATS, help="round the layers' weights first")
    sizes = argparse.ArgumentParser(add_help=False)
    sizes.add_argument("--batch", type=_positive, default=1)
    sizes.add_argument("--length", type=_positive, help="the prompt's tokens")

    parser = argparse.ArgumentParser(prog="ntcompile")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("chat", parents=[model], help="talk with a model")
    command.add_argument("--system", metavar="TEXT", help="the system prompt")
    command.add_argument("--max-new-tokens", type=_positive, default=1024, metavar="N")
    command.add_argument(
        "--temperature", type=_temperature, help="0 is greedy; default: the model's"
    )
    command.set_defaults(run=_chat)

    command = commands.add_parser(
        "explain", parents=[model, sizes], help="show what is served and fused, and why not"
    )
    command.add_argument("--workload", choices=_WORKLOADS[:2], default="prefill")
    command.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    command.set_defaults(run=_explain, chart=None)

    command = commands.add_parser(
        "bench", parents=[model, sizes], help="time ntops beside its peers"
    )
    command.add_argument("--workload", choices=_WORKLOADS, nargs="+", default=_WORKLOADS[:2])
    command.add_argument("--mode", choices=_MODES, default="reduce-overhead", help="for both")
    command.add_argument("--prompt", metavar="TEXT", help="for `serve`, in place of random tokens")
    drafter = command.add_mutually_exclusive_group()
    drafter.add_argument(
        "--lookup", type=_positive, metavar="N", help="also time N drafts by lookup"
    )
    drafter.add_argument("--assistant", metavar="MODEL", help="or by a model or an EAGLE-3 head")
    drafter.add_argument("--mtp", action="store_true", help="or by the model's own MTP head")
    output.add_arguments(command)
    command.set_defaults(run=_bench)

    command = commands.add_parser("build", help="compile the basic kernels into a C library")
    command.add_argument("folder", type=Path, help="where the header and the library go")
    command.add_argument("--dtypes", choices=_DTYPES, nargs="+", default=["bfloat16"])
    command.add_argument("--head-sizes", type=_positive, nargs="+", default=[64], metavar="N")
    command.add_argument("--tiles", type=int, choices=(16, 32, 64, 128), nargs="+", default=[64])
    command.add_argument("--arch", type=_positive, help="as in 90; by default, the current GPU's")
    command.add_argument("--jobs", type=_positive, default=os.cpu_count())
    command.set_defaults(run=_build)

    command = commands.add_parser("survey", help="check every model family in transformers")
    command.add_argument("families", nargs="*", help="model types; by default, all")
    command.add_argument("--json", type=Path, metavar="FILE", help="write the results as JSON")
    command.add_argument("--jobs", type=_positive, default=os.cpu_count())
    command.add_argument(
        "--generate", action="store_true", help="check ntcompile.generate, not a forward pass"
    )
    command.add_argument(
        "--trace-only",
        action="store_true",
        help="with --generate: trace each step with Dynamo, but skip our kernels and Inductor",
    )
    command.set_defaults(run=_survey, chart=None)
    return parser


def _choose_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    print("There is no GPU, so the kernels run in Triton's interpreter.", file=sys.stderr)
    os.environ["TRITON_INTERPRET"] = "1"
    return "cpu"


@torch.no_grad()
def _working_model(arguments: argparse.Namespace, device: str, trial: Workload) -> Any:
    """The model, after one step in eager: what fails there is no fault of a compiler."""
    dtype = getattr(torch, arguments.dtype)
    model = load_model(arguments.model, device, dtype, arguments.attention)
    if arguments.quantize:
        quantize(model, arguments.quantize)
    with blame_the_model(f"{arguments.model} does not run in eager", model.config):
        trial = copy.copy(trial)
        trial.setup(model, None)
        trial.rewind()
        trial.step()
    return model


def _workload(name: str, arguments: argparse.Namespace, length: int, steps: int) -> Workload:
    """`length` is the default, which shrinks to fit a model with few positions."""
    config = load_config(arguments.model).get_text_config()
    later = {"prefill": 0, "generate": steps, "decode": max(steps, Decode.max_steps + 1)}[name]
    room = (getattr(config, "max_position_embeddings", None) or sys.maxsize) - later
    length = arguments.length or max(min(length, room), 1)
    if length > room:
        raise UsageError(f"{arguments.model} has positions for a prompt of {room}, not {length}")
    if name == "decode":
        return Decode(arguments.batch, length, slots=length + later, checked_steps=steps)
    if name == "generate":
        return Generate(arguments.batch, length, new_tokens=steps)
    return Prefill(arguments.batch, length)


def _job(name: str, arguments: argparse.Namespace, device: str) -> Job:
    """Its lengths shrink to fit a model with few positions, and the interpreter."""
    config = load_config(arguments.model).get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or sys.maxsize
    count, length, steps = {"serve": (1, 128, 128), "mixed": (256, 1024, 512)}[name]
    if device == "cpu":
        count, length, steps = min(count, 3), 16, 8
    text: Any = _workload("generate", arguments, length, min(steps, positions // 3))
    make = Job.uniform if name == "serve" else Job.mixed
    batch = text.batch if text.batch > 1 else count
    if name == "mixed" or arguments.prompt is None:
        return make(batch, text.length, text.new_tokens)
    from ntcompile.tools.chat import load_tokenizer  # It imports transformers.

    prompt = tuple(load_tokenizer(arguments.model)(arguments.prompt).input_ids)
    return dataclasses.replace(make(batch, len(prompt), text.new_tokens), prompt=prompt)


def _drafting(arguments: argparse.Namespace, model: Any) -> dict[str, Any]:
    if arguments.assistant is not None:
        placement = {"dtype": model.dtype, "device_map": model.device}
        return {"assistant_model": from_pretrained(arguments.assistant, **placement)}
    return {"use_mtp": True} if arguments.mtp else {"prompt_lookup_num_tokens": arguments.lookup}


def _chat(arguments: argparse.Namespace) -> int:
    device = _choose_device()
    load_config(arguments.model)  # A wrong name is reported before any input is awaited.
    from ntcompile.tools.chat import Chat, load_tokenizer

    tokenizer = load_tokenizer(arguments.model)
    piped = None if sys.stdin.isatty() else sys.stdin.read().rstrip("\r\n")
    if piped is not None and not piped.strip():
        raise UsageError("the input is empty: pipe a message in, or run the command on a terminal")
    model = _working_model(arguments, device, trial=Prefill(length=2))
    torch.seed()  # Making a model or its trial may have fixed it.
    chat = Chat(model, tokenizer, arguments.system, arguments.max_new_tokens, arguments.temperature)
    if piped is None:
        chat.converse()
    else:
        chat.answer(piped)
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    output.check_destinations(arguments)
    device = _choose_device()
    workload = _workload(arguments.workload, arguments, length=128, steps=1)
    model = _working_model(arguments, device, trial=workload)
    from ntcompile.tools.verdict import verdict_on  # It imports Triton, which needs the device.

    print(verdict := verdict_on(model, arguments.batch), end="\n\n", flush=True)
    with torch.no_grad():
        workload.setup(model, None)
        workload.rewind()
        args, kwargs = workload.arguments()
        report = explain(model)(*args, **kwargs)
    print(report)
    if arguments.json is not None:
        fields = {"generation": dataclasses.asdict(verdict)} | json.loads(report.to_json())
        arguments.json.write_text(json.dumps(fields, indent=2))
    return 0


def _bench(arguments: argparse.Namespace) -> int:
    has_drafter = arguments.lookup or arguments.assistant or arguments.mtp
    if (has_drafter or arguments.prompt) and not {"serve", "mixed"} >= set(arguments.workload):
        raise UsageError("drafts and --prompt need `--workload serve` or `--workload mixed`")
    output.check_destinations(arguments)
    device = _choose_device()
    sizes = (1024, 64) if device == "cuda" else (16, 2)
    trial = (
        Prefill(length=2) if set(arguments.workload) == {"prefill"} else Decode(filled=2, slots=4)
    )
    build = functools.partial(_working_model, arguments, device, trial)
    contenders = [inductor(mode=arguments.mode), ntops(mode=arguments.mode)]
    in_our_loop = [contenders[0], ntops(mode=arguments.mode, loop={})]
    cases: list[Case | ServingCase] = []
    for name in dict.fromkeys(arguments.workload):
        if name in ("serve", "mixed"):
            job = _job(name, arguments, device)
            drafting = functools.partial(_drafting, arguments) if has_drafter else None
            cases.append(ServingCase(job.name, build, job, not arguments.quantize, drafting))
        else:
            workload = _workload(name, arguments, *sizes)
            cases.append(
                Case(name, build, workload, in_our_loop if name == "generate" else contenders)
            )
    if device == "cpu":
        print("Outputs are checked, but the times say nothing of a GPU.", file=sys.stderr)
    return output.run_and_report(cases, arguments)


def _build(arguments: argparse.Namespace) -> int:
    os.environ.pop("TRITON_INTERPRET", None)
    from ntcompile.tools.c_library.library import build
    from ntcompile.tools.c_library.variants import Grid

    grid = Grid(arguments.dtypes, arguments.head_sizes, arguments.tiles)
    print(*build(arguments.folder, grid, arguments.arch, arguments.jobs), sep="\n")
    return 0


def _survey(arguments: argparse.Namespace) -> int:
    output.check_destinations(arguments)
    device = _choose_device()
    from ntcompile.tools.survey.run import survey

    modes = {"generates": arguments.generate, "traces_only": arguments.trace_only}
    return survey(arguments.families, device, arguments.jobs, arguments.json, **modes)
