"""Rows in other tools' layouts: each trains as its plainest spelling does, or is refused with a remedy."""

import json
import re

import numpy as np
import pytest

from megatron_dhp.data.conversation import Sampling
from megatron_dhp.data.rows.layouts import MAX_TURNS, read_conversation
from megatron_dhp.data.rows.media import MAX_MEDIA
from tests.data.helpers import (
    chat,
    corpus_of,
    llava,
    pictures_of,
    said,
    text_of,
    video_record,
    write_image,
    write_video,
)

WHAT = {"type": "text", "text": "What?"}
TOOL = {"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}
ZOOM = {"name": "zoom", "arguments": {"factor": 2}}
CALL = {"type": "function", "function": ZOOM}
QUOTED_CALL = {"type": "function", "function": {"name": "zoom", "arguments": '{"factor":2}'}}
QUESTION, ANSWER = chat("What?", "This.")["messages"]


def asked(*parts, **keys):
    return chat([*parts, WHAT], "This.", **keys)


def sharegpt(*turns, **keys):
    return {**keys, "conversations": [{"from": role, "value": value} for role, value in turns]}


def agent(*middle, tools=(TOOL,)):
    return {"messages": [QUESTION, *middle, {"role": "tool", "content": '{"ok": 1}'}, ANSWER], "tools": tools}


# In each list, the first is the plainest spelling.
ALIKE = {
    "text": [
        chat("What?", "This."),
        llava(id=7, source="web", label=True, rejected=None, objects=["bird"], weight=1.0, start=3, tools="[]"),
        llava(label=3, labels=["a"], loss=2.5, text="metadata", channel="chat", images=[], audios=[]),
        {"Conversation": [{"From": "Human", "Value": "What?"}, {"from": "gpt", "text": "This."}]},
        {"messages": json.dumps([QUESTION, ANSWER])},
        chat({"content": [{"type": "text", "value": "What?"}], "loss_weight": 0}, {"content": "This.", "weight": 1}),
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"instruction": "What?", "input": "", "output": "This."},
        {
            "instruction": "What?",
            "input": "",
            "output": "This.",
            "text": "### Instruction:\nWhat?\n### Response:\nThis.",
        },
        llava(history="of art", mask_history=False, video_max_frames=4),
        {"query": "What?", "response": "This.", "history": []},
    ],
    "a system's turn": [
        chat("What?", "This.", system="Be brief."),
        llava(system="Be brief."),
        llava(system_prompt="Be brief."),
        {"messages": [{"role": "developer", "content": "Be brief."}, QUESTION, ANSWER]},
        {**chat("What?", "This.", system="Be brief."), "system": "Be brief."},
    ],
    "history": [
        chat("Hi.", "Hello.", "Say\nit.", "This."),
        {"instruction": "Say", "input": "it.", "output": "This.", "history": [["Hi.", "Hello."]]},
    ],
    "an answer without loss": [
        *(
            chat("Hi.", {"content": "Hello.", key: off}, "What?", "This.")
            for key, off in {
                "loss": False,
                "weight": 0,
                "loss_scale": 0.0,
                "loss_weight": "0",
                "train": "False",
                "trainable": False,
                "step_loss_mask": 0,
            }.items()
        ),
        {"prompt": [*chat("Hi.", "Hello.")["messages"], QUESTION], "completion": [ANSWER]},
    ],
    "an image": [
        asked({"type": "image", "image": "a.png"}),
        llava("<image>\nWhat?", image="a.png", video=None, width=64, clip=[1, 2], nframes=3),
        llava("<image>What?", image=["a.png"]),
        llava("<img>a.png</img>\nWhat?"),
        llava(image="a.png"),
        asked(images=[{"bytes": None, "path": "a.png", "width": 64, "url": "https://example.org/a", "sample_id": 3}]),
        asked({"type": "image", "text": None, "index": 0}, images=["a.png"]),
        chat([{"type": "text", "text": "<image>\nWhat?"}], "This.", images=["a.png"]),
        asked({"type": "image_url", "image_url": {"url": "a.png", "detail": "auto"}}),
        asked({"type": "image_url", "value": "a.png"}),
        chat([{"image": "a.png"}, {"text": "What?"}], "This."),
    ],
    "two images after a system's turn": [
        chat("<image><image>What?", "This.", system="Look.", images=["a.png", "b.png"]),
        chat("What?", "This.", system="Look.", images=["a.png", "b.png"]),
    ],
    "a video": [
        asked({"type": "video", "path": "clip.mp4"}),
        video_record(fps=10.01, clip="clip_0001", duration=6, num_frames=60),
        llava("<image>\nWhat?", video="clip.mp4"),
        llava(videos=["clip.mp4"]),
    ],
    "frames": [
        llava("<video>What?", videos=[["a.png", "b.png"]]),
        llava(video=["a.png", "b.png"]),
        llava("<image>What?", video=["a.png", "b.png"]),
    ],
    "a part of a video": [
        video_record({"path": "clip.mp4", "start": 2, "end": 4}),
        video_record(clip=[2, 4]),
        video_record(startTime=2, endTime=4, duration=2),
        video_record({"path": "clip.mp4", "video-start": 2, "video-end": 4, "from": "the web"}),
        video_record(start="0:02", end_time=4, clip=[2, 4]),
        asked({"type": "video", "video": "clip.mp4"}, start=2, end=4),
        asked({"type": "video", "video_start": 2, "video_end": 4}, videos=["clip.mp4"]),
    ],
    "a video's own rate of sampling": [
        video_record({"path": "clip.mp4", "nframes": 6}),
        video_record({"path": "clip.mp4", "fps": 1}, nframes=2),
        video_record(sample_fps=1, fps=10),
        video_record(chat_template_kwargs={"fps": 1}),
    ],
    "tools": [
        agent({"role": "assistant", "content": None, "tool_calls": [CALL, CALL]}),
        agent({"role": "assistant", "tool_calls": [QUOTED_CALL, CALL]}, tools=json.dumps([TOOL])),
        agent(*[{"role": "tool_call", "content": json.dumps(ZOOM)}] * 2, tools=[json.dumps(TOOL)]),
        agent({"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(ZOOM)}] * 2}, tools=TOOL),
        sharegpt(
            ("human", "What?"),
            ("function_call", json.dumps([ZOOM, ZOOM])),
            ("observation", {"ok": 1}),
            ("gpt", "This."),
            tools=json.dumps([TOOL]),
        ),
    ],
    "words before a call": [
        agent({"role": "assistant", "content": "Wait.", "tool_calls": [CALL]}),
        agent({"role": "assistant", "content": "Wait."}, {"role": "function_call", "content": ZOOM}),
    ],
}

REFUSED = [
    (llava(label=False), "marks an answer to avoid"),
    (llava(label=0), "rename the key"),
    (llava(kto_tag="false"), "marks an answer to avoid"),
    (llava(rejected_response="That."), '"rejected_response", which is for learning from preferences'),
    ({"conversations": [QUESTION], "chosen": ANSWER, "rejected": ANSWER}, "preferences"),
    ({"prompt": "What?", "chosen": "This.", "rejected": "That."}, "preferences"),
    (llava(negative_messages=[[ANSWER]]), "embeddings"),
    (llava(completion_mask=[0, 1]), "tokenised here"),
    (llava(weight=0.5), "samples weigh the same"),
    (llava(add_eos=False), "without its end"),
    (llava(audios=["a.wav"]), "no audio"),
    (llava(image_path="a.png"), 'write it as "image"'),
    (llava(chat_template_kwargs={"enable_thinking": False}), 'would drop "enable_thinking"'),
    (llava(chat_template_kwargs={"messages": []}), 'would drop "messages"'),
    (llava(tools="zoom"), "must be written as JSON"),
    (llava(tools="[" * 100), "nests deeper"),
    ({**chat("What?", "This.", system="One."), "system": "Two."}, "keep one"),
    ({**llava(), "messages": [QUESTION, ANSWER]}, "keep one"),
    ({"prompt": "What?", "completion": "This."}, "needs a list of turns"),
    ({"text": "A passage.", "instruction": "What?", "output": "This."}, "keep one"),
    (llava(history=[["Hi.", "Hello."]]), "write it as turns"),
    (llava(mask_history=True), '"mask_history", but answers alone'),
    (chat("What?", {"content": "This.", "masked": True}), 'turn 2 has "masked"'),
    (chat("What?", {"content": "This.", "label": False}), "turn 2 marks an answer to avoid"),
    (chat("What?", {"content": "This.", "rejected_response": "That."}), "turn 2 marks an answer to avoid"),
    (chat({"content": "What?", "image_url": "a.png"}, "This."), "media in its content"),
    (llava(image="a.png", image_max_pixels=4096), "use one of min_pixels, max_pixels"),
    (video_record(video_maxlen=4), "use one of .*max_frames"),
    (video_record(start=2, duration=2), 'give "end"'),
    (video_record({"path": "clip.mp4", "from": 2, "to": 4}), '"from", which cannot be followed'),
    (video_record({"path": "clip.mp4", "numFrames": 4}), "use one of .*nframes"),
    ({"text": "A bird.", "images": ["a.png"]}, "no place for"),
    ({"messages": [ANSWER]}, 'write it as {"text"'),
    (chat("What?", {"content": "This.", "loss": False}), "off for every answer"),
    (chat("What?", {"content": "This.", "weight": 0.5}), "turn 2 .*give 1 or 0"),
    (chat({"content": "What?", "loss": True}, "This."), "only answers are learnt"),
    (chat({"content": "What?", "images": ["a.png"]}, "This."), "media in its content"),
    (chat("What?", {"content": "This.", "text": "That."}), "keep one"),
    (chat("What?", [{"type": "text", "text": "This.", "loss": False}]), "write it as a string"),
    (agent(ANSWER, {"role": "tool_call", "content": ZOOM, "loss": False}), "one answer with the turn before"),
    (agent({"role": "function_call", "content": "zoom(2)"}), "must be written as JSON"),
    (agent({"role": "function_call", "content": {"name": "zoom", "args": {}}}), 'give {"name"'),
    *(
        (llava(answer=answer), "turn 2 holds .*write it as a string")
        for answer in ([0, 0, 500], ["red", "green"], ["red"], [], 3.10, [{"bbox_2d": [1], "text": "EXIT"}], {"a": 1})
    ),
    (llava(answer=[{"text": "EXIT"}, {"text": "HERE"}]), "write it as a string"),
    (llava("<image>Find <ref-object>.", "Here.", image="a.png", objects={"ref": ["a bird"]}), "turn 1 .*own format"),
    (llava("<image>Find it.", "<bbox>", image="a.png"), "turn 2 .*own format"),
    (llava("<image_1> or <image_2>?", images=["a.png", "b.png"]), "no place beside <image_1>"),
    (llava("<image><image>", video=["a.png", "b.png"]), "placeholder mismatch"),
    (llava(system="<image>", image="a.png"), "no place beside <image>"),
    (llava("<img>a.png</img>", image="a.png"), "no place beside others"),
    (llava("<img>gone.png</img>"), r"gone\.png' is missing"),
    (asked({"type": "image", "index": 1}, {"type": "image", "index": 0}, images=["a.png", "b.png"]), '"index" 1'),
    *(
        (asked({"type": "image", "image": "a.png", key: value}), f'"{key}", which cannot be followed')
        for key, value in {"crop": [0, 0, 9, 9], "detail": "low", "max_pixel": 9, "start": 1}.items()
    ),
    (asked({"type": "image", "image": "a.png", "resized_height": 64}), "give both"),
    (asked({"type": "image", "image": "a.png", "max_pixels": 0}), "above 0"),
    (asked({"type": "image", "image": "a.png", "min_pixels": 9, "max_pixels": 8}), "lower it"),
    (video_record({"path": "clip.mp4", "num_frames": 4}), "use one of .*nframes"),
    (video_record({"path": "clip.mp4", "nframes": 4, "fps": 1}), "keep one"),
    (video_record(nframes=2.5), "whole number"),
    (video_record(fps=1), 'write "sample_fps"'),
    (video_record(clip=[1]), r"give \[start, end\]"),
    (video_record(clip="1-2"), r"give \[start, end\]"),
    (video_record(clip=[1, 2], start=0), "keep one"),
    (video_record(start=1, video_start=2), "keep one"),
    (video_record(start_frame=10), "in seconds"),
    (llava(videos=["clip.mp4"] * 2, clip=[1, 2]), "several videos"),
    (chat(*["Hi."] * (MAX_TURNS + 2)), "over the limit of 2,000"),
    (llava(images=["a.png"] * (MAX_MEDIA + 1)), "over the limit of 10,000"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    write_image(folder / "a.png"), write_image(folder / "b.png", number=1), write_video(folder / "clip.mp4", 60)
    return folder


@pytest.mark.parametrize("name", ALIKE)
def test_spellings_of_one_sample(name, folder, processors):
    for processor in processors.values():
        corpus = corpus_of(folder, ALIKE[name], processor)
        assert len(corpus.summary()) == 3
        for index in range(1, len(ALIKE[name])):
            assert (index, text_of(corpus, index), said(corpus, index)) == (index, text_of(corpus, 0), said(corpus, 0))
            if corpus.sample(0).frames:
                np.testing.assert_array_equal(pictures_of(corpus, index), pictures_of(corpus, 0))


def test_what_the_plainest_spellings_give(folder, qwen):
    corpus = corpus_of(folder, [records[0] for records in ALIKE.values()], qwen)
    place = list(ALIKE).index
    assert said(corpus, place("history")) == "Hello.<|im_end|>This.<|im_end|>"
    assert said(corpus, place("an answer without loss")) == "This.<|im_end|>"
    assert "Hello." in text_of(corpus, place("an answer without loss"))
    counts = {"an image": 1, "a video": 12, "frames": 2, "a part of a video": 4, "a video's own rate of sampling": 6}
    assert {name: len(pictures_of(corpus, place(name))) for name in counts} == counts
    tools = ALIKE["tools"][0]
    messages = [{**message, "content": message["content"] or ""} for message in tools["messages"]]
    assert text_of(corpus, place("tools")) == qwen.tokenizer.apply_chat_template(messages, [TOOL], tokenize=False)
    assert (
        said(corpus, place("tools")) == f"<tool_call>{json.dumps(ZOOM)}</tool_call>" * 2 + "<|im_end|>This.<|im_end|>"
    )


def test_what_cannot_be_followed_is_refused_by_line(folder, qwen):
    corpus = corpus_of(folder, [*(record for record, _ in REFUSED), llava()], qwen, bad_samples="skip")
    assert [corpus.name(index) for index in range(len(corpus))] == [f"{folder}/train.jsonl:{len(REFUSED) + 1}"]
    for line, (problem, (_, message)) in enumerate(zip(corpus.problems(), REFUSED, strict=True), 1):
        assert re.search(f"train.jsonl:{line}: .*{message}", problem)


def test_boxes_that_are_written_out_stay_text(folder, qwen):
    answer = "<bbox>[1, 2, 3, 4]</bbox>"
    assert said(corpus_of(folder, [llava("Use <bbox> tags.", answer)], qwen), 0) == answer + "<|im_end|>"


def test_a_mediums_options_go_before_the_rows():
    record = asked(
        {"type": "image", "image": "a.png", "max_pixels": "1e4"},
        {"type": "image", "image": "b.png"},
        {"type": "video", "video": ["a.png", "b.png"], "sample_fps": 0.5},
        {"type": "video", "video": "frames", "fps": 10, "sample_fps": 1},
        max_pixels=5000,
        chat_template_kwargs={"min_pixels": 9},
    )
    assert [(medium.fps, medium.sampling) for medium in read_conversation(record).media] == [
        (None, Sampling(9, 10_000)),
        (None, Sampling(9, 5000)),
        (0.5, Sampling(9, 5000, sample_fps=0.5)),
        (10, Sampling(9, 5000, sample_fps=1)),
    ]


def test_pictures_listed_as_videos_are_animations_if_each_has_a_place():
    for names in (["a.webp"], ["a.webp", "b.png"]):
        media = read_conversation(llava("<video>" * len(names), videos=names)).media
        assert [medium.source for medium in media] == names
