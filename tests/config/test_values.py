from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
import pytest
from typing_extensions import NotRequired, TypedDict

from megatron_dhp import DHPError
from megatron_dhp.config.values import Amount, Between, Count, Switch, check_fields, convert
from megatron_dhp.files import parse_yaml


class Wire(TypedDict):
    speed: Amount
    hops: NotRequired[Count]


@dataclass(frozen=True, kw_only=True)
class Node:
    gpus: Annotated[int, Between(1, 8)]
    wire: Wire | None = None
    shared: Switch = False

    def __post_init__(self):
        check_fields(self)
        if self.shared and self.gpus == 1:
            raise DHPError("one GPU cannot be shared")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    nodes: tuple[Node, ...] = ()
    kind: Literal["a", "b"] | list[Count] = "a"
    shape: tuple[Count, Amount] = (1, 1)
    loads: Mapping[str, Amount] = field(default_factory=dict)


def test_a_document_becomes_its_dataclasses():
    document = parse_yaml("nodes: [{gpus: 4e0, wire: {speed: 2}}]\nkind: ['3']", "c.yaml")
    assert repr(convert(Cluster, document, "the cluster")) == repr(
        Cluster(nodes=(Node(gpus=4, wire={"speed": 2.0}),), kind=[3])
    )
    assert type(Node(gpus=np.int64(2)).gpus) is int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "c.yaml: the cluster is empty: give a mapping with the keys nodes, kind, shape, loads"),
        ("nodes:\n- gpus: 1\n- gpu: 1", "c.yaml:3: unknown key 'gpu' in nodes[1]; did you mean 'gpus'?"),
        ("1: 2", "c.yaml:1: unknown key 1 in the cluster; the keys are nodes, kind, shape, loads"),
        ("nodes:\n- shared: true", "c.yaml:2: nodes[0] lacks gpus: give a whole number from 1 to 8"),
        ("nodes:\n- gpus: true", "c.yaml:2: nodes[0].gpus is True: give a whole number from 1 to 8"),
        ("nodes:\n- gpus: 1e300", "c.yaml:2: nodes[0].gpus is 1e+300: give a whole number from 1 to 8"),
        ("nodes:\n- {gpus: 1, wire: {speed: .nan}}", "c.yaml:2: nodes[0].wire.speed is nan: give a number from 0 to"),
        ("nodes:\n- {gpus: 1, wire: {speed: 1, hops: 0}}", "c.yaml:2: nodes[0].wire.hops is 0: give a whole number"),
        ("nodes:\n- {gpus: 1, shared: true}", "c.yaml:2: one GPU cannot be shared"),
        ("kind: [0]", "c.yaml:1: kind is [0]: give one of a, b or a list in brackets, each item a whole number"),
        ("shape: [1]", "c.yaml:1: shape is [1]: give a list of 2"),
        ("shape: [1, -1]", "c.yaml:1: shape[1] is -1: give a number from 0"),
        ("loads:\n  x: y", "c.yaml:2: loads.x is 'y': give a number"),
    ],
)
def test_a_failure_names_the_value_the_place_and_the_remedy(text, message):
    with pytest.raises(DHPError) as caught:
        convert(Cluster, parse_yaml(text, "c.yaml"), "the cluster", "c.yaml")
    assert str(caught.value).startswith(message)


def test_a_dataclass_built_in_code_checks_itself():
    with pytest.raises(DHPError, match=r"^gpus is 2\.5: give a whole number from 1 to 8$"):
        Node(gpus=2.5)
    with pytest.raises(DHPError, match=r"^steps is True: give a whole number$"):
        convert(int, True, "steps")
