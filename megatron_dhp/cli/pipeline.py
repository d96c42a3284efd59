"""`megatron-dhp pipeline`: plan pipeline stages along a chain of sites."""

import argparse
import json
from collections.abc import Sequence

from megatron_dhp.config.values import LARGEST_COUNT
from megatron_dhp.pipeline import PipelinePlan, exchange, load_problem, plan_pipeline
from megatron_dhp.pipeline.files import load_job, load_site
from megatron_dhp.pipeline.problem import PipelineJob, Site
from megatron_dhp.pipeline.report import PICTURE, draw_plan, format_plan


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    args.run(args)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp pipeline",
        description="Cut a model into pipeline stages along a chain of sites. Use plan where one file may describe "
        "every site; otherwise run forward at each site from first to last, then backtrack from last to first.",
    )
    steps = parser.add_subparsers(required=True, metavar="STEP")

    plan = steps.add_parser("plan", help="plan all sites from one file")
    plan.set_defaults(run=_plan)
    plan.add_argument("file", metavar="FILE", help="the problem, in YAML or JSON")
    plan.add_argument("--stages", type=_positive, metavar="S", help="the number of stages (default: the best)")
    plan.add_argument("--megatron", action="store_true", help="give all stages equal replicas; print launch flags")
    plan.add_argument("--replicas", type=_positive, metavar="R", help="like --megatron, with this many replicas")
    plan.add_argument(
        "--pre-partition",
        type=_whole,
        metavar="OVERLAP",
        help="hold each site to its share of the layers, plus OVERLAP on either side; may lose the optimum",
    )
    plan.add_argument("--draw", metavar="PICTURE", help="also draw the plan, as .png, .svg or .pdf")

    forward = steps.add_parser("forward", help="at one site: write the summary for the next site")
    forward.set_defaults(run=_forward)
    backtrack = steps.add_parser(
        "backtrack", help="at one site: print its stages, and write the cut for the one before"
    )
    backtrack.set_defaults(run=_backtrack)
    for step in (forward, backtrack):
        step.add_argument("--model", required=True, metavar="FILE", help="the model file that all sites share")
        step.add_argument("--site", required=True, metavar="FILE", help="this site's own file")
        step.add_argument("--summary", metavar="FILE", help="the previous site's summary; the first site has none")
    forward.add_argument("-o", "--output", required=True, metavar="FILE", help="where to write the message")
    backtrack.add_argument(
        "--cut", required=True, metavar="FILE", help="the next site's cut; at the last site, what its forward wrote"
    )
    backtrack.add_argument("-o", "--output", metavar="FILE", help="where to write the cut; the first site has none")
    for step in (plan, backtrack):
        step.add_argument("--json", action="store_true", help="print the plan as JSON")
    return parser


def _whole(word: str, least: int = 0) -> int:
    if not word.isdecimal() or not least <= float(word) <= LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number from {least} to {LARGEST_COUNT}")
    return int(word)


def _positive(word: str) -> int:
    return _whole(word, least=1)


def _plan(args: argparse.Namespace) -> None:
    overrides = {key: value for key in ("stages", "replicas") if (value := getattr(args, key))}
    if args.pre_partition is not None:
        overrides["pre_partition"] = {"overlap": args.pre_partition}
    if args.draw:
        PICTURE.check(args.draw, [args.file])
    problem = load_problem(args.file, **overrides)
    plan = plan_pipeline(problem, megatron=args.megatron)
    if args.draw:
        draw_plan(plan, args.draw)
    _print(plan, problem.sites, as_json=args.json)


def _forward(args: argparse.Namespace) -> None:
    job, site = _load_site(args)
    exchange.forward(job, site, args.summary, args.output)
    _, following = exchange.neighbours(job, site)
    if following:
        print(f"Send {args.output} to {following}, which gives it to forward and to backtrack as --summary.")
    else:
        print(f"{site.name} is the last site: now run backtrack here, with {args.output} as --cut.")


def _backtrack(args: argparse.Namespace) -> None:
    job, site = _load_site(args)
    _print(exchange.backtrack(job, site, args.summary, args.cut, args.output), [site], as_json=args.json)
    previous, _ = exchange.neighbours(job, site)
    if previous and not args.json:
        print(f"\nSend {args.output} to {previous}, which gives it to backtrack as --cut.")


def _load_site(args: argparse.Namespace) -> tuple[PipelineJob, Site]:
    job = load_job(args.model)
    return job, load_site(args.site, job)


def _print(plan: PipelinePlan, sites: Sequence[Site], *, as_json: bool) -> None:
    print(json.dumps(plan.to_json(), indent=2) if as_json else format_plan(plan, sites))
