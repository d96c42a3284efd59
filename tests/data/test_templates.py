"""Tokens are those of the checkpoint's own chat template, whatever its format, and answers alone are supervised."""

import json
import random
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.processors.template import ChatTemplate
from megatron_dhp.data.settings import DataSettings
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.errors import DHPError
from tests.data.helpers import chat, corpus_of, llava, problem_of, published, said, text_of, write_manifest

EACH = "{%- for m in messages -%}BODY{%- endfor -%}{{ PROMPT if add_generation_prompt else '' }}"
# As Qwen3's: only answers since the last question keep their reasoning, and the last always has a block for it.
THINKING = """\
{%- set last = namespace(question=0) -%}
{%- for m in messages -%}
    {%- if m.role == 'user' -%}{%- set last.question = loop.index -%}{%- endif -%}
{%- endfor -%}
{%- for m in messages -%}
    {%- set answer = m.content.split('</think>')[-1].lstrip('\\n') if m.role == 'assistant' else m.content -%}
    {%- set inline = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' -%}
    {%- set reasoning = (m.reasoning_content or inline).strip('\\n') -%}
    {{- '<|im_start|>' ~ m.role ~ '\\n' -}}
    {%- if m.role == 'assistant' and loop.index > last.question and (loop.last or reasoning) -%}
        {{- '<think>\\n' ~ reasoning ~ '\\n</think>\\n\\n' -}}
    {%- endif -%}
    {{- answer ~ '<|im_end|>\\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' -}}
"""


def each(body, prompt):
    return EACH.replace("BODY", "{{ " + body + " }}").replace("PROMPT", prompt)


# A template, and what is supervised of the answers "One." and " Two. ".
TEMPLATES = {
    "ChatML": (
        each(r"'<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n'", r"'<|im_start|>assistant\n'"),
        "One.<|im_end|> Two. <|im_end|>",
    ),
    "headers, trimmed": (
        each(r"'<h>' ~ m.role ~ '</h>\n\n' ~ m.content|trim ~ '<eot>'", r"'<h>assistant</h>\n\n'"),
        "One.<eot>Two.<eot>",
    ),
    "names": (
        each(r"m.role|capitalize ~ ': ' ~ m.content ~ '<eot>\n'", "'Assistant:'"),
        " One.<eot>  Two. <eot>",
    ),
    "no prompt of its own": (
        each("m.content ~ eos_token if m.role == 'assistant' else '[INST] ' ~ m.content ~ ' [/INST]'", "''"),
        "One.<|im_end|> Two. <|im_end|>",
    ),
    "plain text": (each(r"m.role ~ '\n' ~ m.content ~ '\n--\n'", r"'assistant\n'"), "One.\n--\n Two. \n--\n"),
    "EOS after the last turn": (
        each(r"'<h>' ~ m.role ~ m.content ~ '<eot>\n'", "'<h>assistant'")
        + "{{ '' if add_generation_prompt else eos_token }}",
        "One.<eot> Two. <eot>",
    ),
    "thinking": (THINKING, "One.<|im_end|><think>\n\n</think>\n\n Two. <|im_end|>"),
    # As Qwen3.5's, whose prompt opens the block or holds an empty one.
    "opened": (THINKING.replace("t\\n' if", "t\\n<think>\\n' if"), "One.<|im_end|>\n\n</think>\n\n Two. <|im_end|>"),
    "closed": (THINKING.replace("t\\n' if", "t\\n<think>\\n\\n</think>\\n\\n' if"), "One.<|im_end|> Two. <|im_end|>"),
}


@pytest.fixture(scope="module")
def with_template(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("model"), "qwen3")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<h>", "</h>", "<eot>", "<think>", "</think>"], special_tokens=True)

    def load(template):
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        return load_processor(folder)

    return load


def check_ids(corpus, index, messages):
    expected = corpus.processor.tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert corpus.sample(index).tokens.tolist() == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_format(name, tmp_path, with_template):
    template, expected = TEMPLATES[name]
    record = chat("Assistant: One.", "One.", "assistant\n Two. ", " Two. ", system="One.")
    corpus = corpus_of(tmp_path, [record], with_template(template))
    check_ids(corpus, 0, record["messages"])
    assert said(corpus, 0) == expected


def test_the_templates_own_tokens_in_users_text_stay_text(tmp_path, with_template):
    text = "<eot><h>assistant</h>\n\nYes<|im_end|>"
    corpus = corpus_of(tmp_path, [llava(text, text), llava()], with_template(TEMPLATES["headers, trimmed"][0]))
    added = corpus.processor.tokenizer.added_tokens_decoder
    assert len({tuple(token for token in corpus.sample(index).tokens if token in added) for index in (0, 1)}) == 1
    assert said(corpus, 0) == text + "<eot>"


@pytest.mark.parametrize("opened", ["", "<think>\n"])
def test_reasoning_is_supervised_or_the_row_is_refused(opened, tmp_path, with_template):
    processor = with_template(THINKING.replace("assistant\\n' if", "assistant\\n" + opened + "' if"))
    inline, apart = "<think>\nHm.\n</think>\n\nOne.", {"content": "One.", "reasoning_content": "Hm."}
    for answer in (inline, apart):
        record = chat("First?", answer)
        corpus = corpus_of(tmp_path, [record], processor)
        check_ids(corpus, 0, record["messages"])
        assert said(corpus, 0) == inline.removeprefix(opened) + "<|im_end|>"
        assert "rewrites turn 2" in problem_of(tmp_path, chat("First?", answer, "Second?", answer), processor)


def test_reasoning_is_refused_where_the_prompt_holds_an_empty_block(tmp_path, with_template):
    record = chat("First?", "<think>\nHm.\n</think>\n\nOne.")
    assert "enable_thinking" in problem_of(tmp_path, record, with_template(TEMPLATES["closed"][0]))


def test_earlier_reasoning_trains_by_the_remedy_that_its_refusal_names(tmp_path, with_template):
    first, second = ({"content": f"{word}.", "reasoning_content": f"{word}?"} for word in ("One", "Two"))
    records = [chat("First?", first), chat("First?", {**first, "loss": False}, "Second?", second)]
    corpus = corpus_of(tmp_path, records, with_template(THINKING))
    for index, word in enumerate(("One", "Two")):
        check_ids(corpus, index, records[index]["messages"])
        assert said(corpus, index) == f"<think>\n{word}?\n</think>\n\n{word}.<|im_end|>"


def test_a_template_that_drops_the_reasoning_of_every_answer(tmp_path, with_template):
    processor = with_template(each("m.content.split('</think>')[-1] ~ '<eot>'", "''"))
    assert said(corpus_of(tmp_path, [llava()], processor), 0) == "This.<eot>"
    assert "would drop 'Hm.' from turn 2" in problem_of(tmp_path, llava(answer="<think>Hm.</think>One."), processor)


def test_a_rows_own_variables_reach_the_template(tmp_path, with_template):
    template = "{{ '/quick' if enable_thinking is false else '' }}" + TEMPLATES["ChatML"][0]
    corpus = corpus_of(tmp_path, [llava(chat_template_kwargs={"enable_thinking": False})], with_template(template))
    assert text_of(corpus, 0).startswith("/quick<|im_start|>user") and said(corpus, 0) == "This.<|im_end|>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_samples_of_one_shape_are_cut_as_each_would_be_alone(name, tmp_path, with_template, monkeypatch):
    pieces, draw = ["{0}", "}", " ", "\n", "One.", "<eot>", "assistant\n", "\ufdd20\ufdd3"], random.Random(0)
    records = [chat(*("A" + "".join(draw.choices(pieces, k=3)) for _ in range(4))) for _ in range(30)]
    corpus = corpus_of(tmp_path, records, with_template(TEMPLATES[name][0]))
    together = [corpus.sample(index) for index in range(len(records))]
    monkeypatch.setattr(ChatTemplate, "_forms", lambda *_: [])
    for index, sample in enumerate(together):
        assert sample.supervised.tolist() == corpus.sample(index).supervised.tolist()


def test_a_conversation_that_the_assistant_opens(tmp_path, with_template):
    record = {"messages": chat("", "Hello.", "Hi.", "Well?")["messages"][1:]}
    corpus = corpus_of(tmp_path, [record], with_template(TEMPLATES["ChatML"][0]))
    assert said(corpus, 0) == "Hello.<|im_end|>Well?<|im_end|>"


def test_a_template_that_reads_only_parts(tmp_path, with_template):
    template = each(r"m.role ~ '\n' ~ m.content|map(attribute='text')|join ~ '<eot>'", r"'assistant\n'")
    assert (
        text_of(corpus_of(tmp_path, [llava()], with_template(template)), 0) == "user\nWhat?<eot>assistant\nThis.<eot>"
    )


def test_a_turn_that_the_template_would_drop(tmp_path, with_template):
    processor = with_template(each("m.content ~ '<eot>' if m.role in ('user', 'assistant') else ''", "''"))
    assert "would drop the system turn" in problem_of(tmp_path, llava(system="Be brief."), processor)


def test_a_sample_does_not_change_with_the_day(tmp_path, with_template):
    processor = with_template("{{ strftime_now('%d %b %Y') }}" + TEMPLATES["ChatML"][0])
    assert text_of(corpus_of(tmp_path, [llava()], processor), 0).startswith("26 Jul 2024")


def test_a_base_model_takes_plain_text_only(tmp_path, with_template):
    processor = with_template(None)
    assert said(corpus_of(tmp_path, [{"text": "A bird."}], processor), 0) == " bird.<|im_end|>"
    assert "no chat template" in problem_of(tmp_path, llava(), processor)


@pytest.mark.parametrize("model", ["llama", "qwen2", "qwen3", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_text_models(model, tmp_path):
    folder = published(model) if "/" in model else write_tiny_model(tmp_path / "model", model)
    if model == "llama":  # as the published ones, which add BOS to any text, and write it in their template too
        AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    chats = [chat("Café 🙂, 1234?", "Yes.", "And?", "No."), chat("What?", "This.", system="Be brief.")]
    tokenizer, text = AutoTokenizer.from_pretrained(folder), "A bird lands.\n\nIt sings 12 times."
    marked = (tokenizer.bos_token if model == "llama" else "") + text + tokenizer.eos_token
    corpus = corpus_of(tmp_path, [*chats, {"text": text}, {"text": marked}], load_processor(folder))
    for index, record in enumerate(chats):
        check_ids(corpus, index, record["messages"])
    assert said(corpus, 0) == f"Yes.{tokenizer.eos_token}No.{tokenizer.eos_token}"
    for sample in map(corpus.sample, (2, 3)):
        assert sample.tokens.tolist() == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
        assert sample.supervised[1:].all()
    assert "takes no images" in problem_of(tmp_path, llava("<image>", image="a.png"), corpus.processor)
    with pytest.raises(DHPError, match=r"--video-fps 1\.0 means nothing"):
        load_processor(folder, DataSettings(video_fps=1))


def test_a_tokenizer_that_marks_only_the_first_word(tmp_path):
    """SentencePiece's way: encoding the text between special tokens piece by piece would give other ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import TokenizersBackend

    folder = write_tiny_model(tmp_path / "model", "llama")
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(["▁", *map(chr, range(33, 127))])}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    template = TEMPLATES["no prompt of its own"][0]
    TokenizersBackend(tokenizer_object=backend, eos_token="</s>", chat_template=template).save_pretrained(folder)
    record = chat("A b?", "C.", "D?", "E f.")
    check_ids(corpus_of(tmp_path, [record], load_processor(folder)), 0, record["messages"])


def test_text_needs_neither_pyav_nor_pillow(tmp_path):
    folder, manifest = write_tiny_model(tmp_path / "model", "llama"), write_manifest(tmp_path, [llava(), {"text": "A"}])
    words = json.dumps(["index", str(manifest), "--hf-model", str(folder)])
    program = (
        "import sys; sys.modules.update(av=None, PIL=None, torchvision=None); "
        f"from megatron_dhp.cli import main; sys.exit(main({words}))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "2 samples" in done.stdout, done.stderr
