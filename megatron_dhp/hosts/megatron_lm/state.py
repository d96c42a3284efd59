"""The process's session. Megatron-LM keeps its own state in globals, so its hooks have no other place for it."""

from collections.abc import Callable
from dataclasses import dataclass

from megatron_dhp.batch.adapters import Adapter, megatron_samples
from megatron_dhp.engine.session import Session
from megatron_dhp.planner import CostModel


@dataclass
class PlugIns:
    """What the script gave to `install()` and `pretrain()`."""

    adapter: Adapter = megatron_samples
    cost: Callable[[CostModel], CostModel] | None = None
    evaluates_alone: bool = False  # it has the last rank run a further evaluation step by itself


plug_ins = PlugIns()
_session: Session | None = None


def current_session() -> Session | None:
    """None without `--dhp`, and before the groups exist."""
    return _session


def begin_session(session: Session) -> None:
    global _session
    end_session()
    _session = session
    session.adjust_cost = plug_ins.cost


def end_session() -> None:
    global _session
    if _session is not None:
        _session.close()
    _session = None
