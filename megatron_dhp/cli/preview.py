"""`megatron-dhp preview`: a page that shows some rows as the model gets them."""

import argparse
from collections.abc import Sequence

from megatron_dhp.cli._data import add_data, add_model, add_rows, choose, open_data, parse_rows
from megatron_dhp.errors import DHPError


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp preview",
        description="Write one self-contained page with some rows as the model gets them: each frame with its time, "
        "and the rendered conversation with its supervised tokens marked. Give the data flags that training has.",
    )
    add_model(parser)
    add_rows(parser)
    parser.add_argument("--output", "-o", default="preview.html", metavar="PAGE", help="(default: preview.html)")
    parser.add_argument(
        "--frames", type=int, default=32, metavar="N", help="the most frames shown of one video (default: 32)"
    )
    arguments = add_data(parser).parse_args(argv)
    rows = parse_rows(arguments.rows)
    if arguments.frames < 1:
        raise DHPError(f"--frames is {arguments.frames}: give a number above 0")

    from megatron_dhp.outputs import check_output, write_output
    from megatron_dhp.tools.preview import PREVIEW, page  # loads torch

    check_output(arguments.output, PREVIEW)
    corpus = open_data(arguments, arguments.hf_model)
    chosen = choose(corpus, rows)
    model = arguments.hf_model or "the demo's tiny Qwen3-VL (add --hf-model for your own)"
    with write_output(arguments.output, PREVIEW, as_private_as=corpus.most_private_file()) as file:
        file.writelines(page(corpus, chosen, model, arguments.frames))
    print(f"wrote {len(chosen)} row(s), as {model} gets them, to {arguments.output}")
    return 0
