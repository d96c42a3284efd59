"""The process's session under Bridge, whose hooked functions have no argument to carry it."""

from typing import Any

from megatron_dhp.engine.session import Session


class Running:
    session: Session | None = None  # None without DHP, before the groups exist, and after training
    groups: Any = None  # Bridge's ProcessGroupCollection

    def batch(self) -> dict[str, Any] | None:
        """The planned micro-batch whose forward step is running."""
        return self.session.batch if self.session else None

    def end(self) -> None:
        session, self.session, self.groups = self.session, None, None
        if session is not None:
            session.close()


running = Running()
