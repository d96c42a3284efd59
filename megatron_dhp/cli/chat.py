"""`megatron-dhp chat`: an exported model's answers to some rows, beside the references."""

import argparse
import textwrap
from collections.abc import Sequence

from megatron_dhp.cli._data import add_data, add_rows, choose, open_data, parse_rows
from megatron_dhp.config.refusals import flag
from megatron_dhp.data.escapes import printable
from megatron_dhp.errors import DHPError

_QUESTION_CHARACTERS = 600


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp chat",
        description="Run a model on some rows, and show its last answer to each beside the row's own. It decodes "
        "greedily, on one device. An export sees images and videos as it did in training, unless flags say otherwise.",
    )
    parser.add_argument("model", metavar="MODEL", help="an exported model or adapter, or any Hugging Face checkpoint")
    add_rows(parser)
    parser.add_argument("--hf-model", metavar="NAME_OR_DIR", help="an adapter's base (default: the one that it names)")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="in an answer (default: 256)")
    arguments = add_data(parser).parse_args(argv)
    rows = parse_rows(arguments.rows)
    if arguments.max_new_tokens < 1:
        raise DHPError(f"--max-new-tokens is {arguments.max_new_tokens}: give a number above 0")

    from megatron_dhp.tools.chat import Answerer, find_model, question_of, trained_sampling  # loads torch

    base, adapter = find_model(arguments.model, arguments.hf_model)
    if noted := {
        key: value for key, value in trained_sampling(arguments.model).items() if vars(arguments)[key] is None
    }:
        vars(arguments).update(noted)
        print("as in training:", *(f"{flag(key)} {value}" for key, value in noted.items()), end="\n\n", flush=True)
    corpus = open_data(arguments, base)
    chosen = choose(corpus, rows)
    answerer, same = Answerer(base, adapter), 0
    for samples in chosen:
        question, *others = (question_of(corpus, index) for index in samples)
        text = (
            question.text
            if len(question.text) <= _QUESTION_CHARACTERS
            else "... " + question.text[-_QUESTION_CHARACTERS:]
        )
        _show("row", corpus.name(samples[0]))
        _show("prompt", text)
        _show("chosen" if others else "reference", question.reference)
        for other in others:
            _show("rejected", other.reference)
        answer, is_whole = answerer.answer(corpus, samples[0], question, arguments.max_new_tokens)
        _show("model", answer + ("" if is_whole else f" (cut at --max-new-tokens {arguments.max_new_tokens})"))
        same += is_whole and answer.strip() == question.reference.strip()
        print(flush=True)
    print(f"{same} of {len(chosen)} answer(s) equal the reference, letter for letter")
    return 0


def _show(label: str, text: str) -> None:
    indented = textwrap.indent(printable(text.strip(), but="\n\t"), " " * 11)
    print(f"{label + ':':11}{indented.lstrip()}".rstrip(), flush=True)
