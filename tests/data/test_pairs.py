"""Preference pairs, in each library's layout, against transformers' rendering of the two conversations."""

import numpy as np
import pytest

from megatron_dhp.errors import DHPError
from tests.data.helpers import (
    chat,
    corpus_of,
    llava,
    pictures_of,
    problem_of,
    said,
    text_of,
    video_record,
    write_image,
    write_video,
)

PROMPT = chat("Hi.", "Hello.", "Sky?")["messages"]
BLUE, RED = ({"role": "assistant", "content": text} for text in ("Blue.", "Red."))
SHAREGPT = [{"from": ("human", "gpt")[place % 2], "value": turn["content"]} for place, turn in enumerate(PROMPT)]
HISTORY = [["Hi.", "Hello."]]


def pairs_of(folder, records, processor, **options):
    return corpus_of(folder, records, processor, objective="dpo", **options)


def test_every_layout_gives_the_same_pair(tmp_path, qwen):
    records = [
        {"messages": [*PROMPT, BLUE], "rejected_response": "Red."},
        {"messages": [*PROMPT, BLUE], "rejected_response": [RED], "rejected_images": [], "rejected_messages": None},
        {"messages": [*PROMPT, BLUE], "rejected_messages": [*PROMPT, RED]},
        {"history": HISTORY, "query": "Sky?", "response": "Blue.", "rejected_response": "Red."},
        {
            "conversations": SHAREGPT,
            "chosen": {"from": "gpt", "value": "Blue."},
            "rejected": {"from": "gpt", "value": "Red."},
        },
        {"history": HISTORY, "instruction": "Sky?", "input": "", "chosen": "Blue.", "rejected": "Red."},
        {"history": HISTORY, "Question": "Sky?", "system": "", "Chosen": "Blue.", "Rejected": "Red."},
        {"prompt": PROMPT, "chosen": [BLUE], "rejected": [RED]},
        {"prompt": PROMPT, "chosen": [*PROMPT, BLUE], "rejected": [*PROMPT, RED]},
        {"chosen": [*PROMPT, BLUE], "rejected": [*PROMPT, RED]},
        {"prompt": "Hi.", "chosen": [*PROMPT, BLUE], "rejected": [*PROMPT, RED], "messages": [*PROMPT, BLUE]},
    ]
    corpus = pairs_of(tmp_path, records, qwen)
    assert corpus.pairs and corpus.rows == len(records) == len(corpus) / 2
    for index in range(len(corpus)):
        answer = (BLUE, RED)[index % 2]
        assert text_of(corpus, index) == qwen.tokenizer.apply_chat_template([*PROMPT, answer], tokenize=False)
        assert said(corpus, index) == answer["content"] + "<|im_end|>"
        assert corpus.name(index).endswith(f"train.jsonl:{index // 2 + 1}")
    assert len(set(corpus.opening_keys(range(len(corpus)))) - {0}) == 1


def test_strings_are_plain_text_only_where_they_continue_one(tmp_path, qwen):
    records = [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"prompt": "<|im_start|>assistant\n", "chosen": "Blue.", "rejected": "Red."},
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": " Red."},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    ]
    corpus = pairs_of(tmp_path, records, qwen)
    for index in range(4):
        assert text_of(corpus, index) == "The sky is" + said(corpus, index)
        assert said(corpus, index) == (" blue.", " green.")[index % 2] + "<|im_end|>"
    assert (said(corpus, 8), said(corpus, 9)) == (" blue.<|im_end|>", " black.<|im_end|>")
    assert text_of(corpus, 5) == "<|im_start|>assistant\nRed.<|im_end|>"
    assert text_of(corpus, 6) == qwen.tokenizer.apply_chat_template(chat("Sky?", "Blue.")["messages"], tokenize=False)


def test_each_side_has_its_own_media_also_in_an_index_that_is_built_again(tmp_path, qwen):
    write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png", 64, 128)
    asking = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    records = [
        llava("<image>What?", images=["a.png"], rejected_images=["b.png"]),
        llava("<image>What?", images=["a.png"], rejected_response="No."),
        {"images": ["b.png"], "prompt": asking, "chosen": [BLUE], "rejected": [RED]},
        {"image": "b.png", "question": "What?", "chosen": "Blue.", "rejected": "Red."},
    ]
    for _ in range(2):
        corpus = pairs_of(tmp_path, records, qwen)
        assert [pictures_of(corpus, index).shape[2] for index in range(8)] == [64, 128, 64, 64, 128, 128, 128, 128]
        assert text_of(corpus, 5) == text_of(corpus, 7)
        records.append({"prompt": "Same?", "chosen": "Yes.", "rejected": "Yes."})
    assert "1 with the same answer on both sides" in corpus.summary()[-1]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (llava(), "no preference pair.*drop --objective dpo"),
        ({"text": "Plain."}, "no preference pair"),
        ({"prompt": "Sky?", "chosen": "Blue."}, 'needs "rejected"'),
        ({"task": "Sky?", "chosen": "Blue.", "rejected": "Red."}, "no question.*--columns"),
        ({"prompt": "Sky?", "chosen": ["Blue.", "Grey."], "rejected": "Red."}, "give an answer as text"),
        ({"messages": [*PROMPT, BLUE], "chosen": "Blue.", "rejected": "Red."}, "follows no question"),
        ({"messages": PROMPT, "rejected_response": "Red."}, "chosen side, the last question has no answer"),
        ({"chosen": [*PROMPT, BLUE], "rejected": [PROMPT[0], RED, PROMPT[2], RED]}, "last answer alone"),
        (llava(images=["a.png"], rejected_messages=[*PROMPT, RED]), 'add "rejected_images"'),
        (llava(rejected_response="No.", rejected_messages=[*PROMPT, RED]), "keep one"),
        ({"messages": PROMPT, "history": HISTORY, "chosen": "Blue.", "rejected": "Red."}, '"history"'),
        ({"history": HISTORY, "chosen": [*PROMPT, BLUE], "rejected": [*PROMPT, RED]}, '"history"'),
        ({"image_path": "a.png", "prompt": "It is", "chosen": " blue.", "rejected": " red."}, '"image_path" and no'),
        (llava(rejected_response="No.", weight=2), "weigh the same"),
        (llava(rejected_response="No.", rejected_images=["gone.png"]), "gone.png' is missing"),
    ],
)
def test_what_is_no_pair_is_refused(record, reason, tmp_path, qwen):
    with pytest.raises(DHPError, match=rf"(?s)^1 bad sample.*train\.jsonl:1: .*{reason}"):
        pairs_of(tmp_path, [record], qwen)


def test_fine_tuning_names_the_objective(tmp_path, qwen):
    for record in (llava(rejected_response="No."), {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."}):
        assert "--objective dpo" in problem_of(tmp_path, record, qwen)


def test_a_pair_is_skipped_thinned_split_and_drawn_as_one(tmp_path, qwen):
    write_video(tmp_path / "clip.mp4", 100)
    records = [video_record(rejected_response="No. " * 10), llava(), llava(rejected_response="No. " * 100)]
    records += [llava(f"Question {number}?", rejected_response="No.") for number in range(7)]
    for _ in range(2):  # the thinning is found, then read
        corpus = pairs_of(tmp_path, records, qwen, most_tokens=150, long_samples="thin", bad_samples="skip")
        assert corpus.rows == 8 and [line.split(":")[1] for line in corpus.problems()] == ["2", "3"]
        assert corpus.media_keys(0) == corpus.media_keys(1) and 1 < len(corpus.media_keys(0)) < 10
        assert [len(corpus.sample(index).tokens) for index in (0, 1)] == corpus.sizes([0, 1])[:, 0].tolist()
        assert corpus.sizes([1])[0, 0] <= 150
    assert "8 pairs" in corpus.summary()[0] and "  1 thinned" in corpus.summary()[-1]
    order = corpus.order(8, 8, seed=3)
    assert sorted(order) == list(range(16)) and (order[1::2] == order[::2] + 1).all() and not (order[::2] % 2).any()
    np.testing.assert_array_equal(corpus.order(11, 2, seed=3), order[6:10])
    parts = [corpus.part(0, 0.73), corpus.part(0.73, 1)]
    assert [part.rows for part in parts] == [5, 3] and said(parts[1], 0) == "This.<|im_end|>"
