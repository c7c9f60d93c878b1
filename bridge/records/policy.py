"""The part of the config that records go by."""

from collections.abc import Mapping
from dataclasses import dataclass

from bridge.records.reviewer import AgentReview
from bridge.records.settings import CallEndHook, RecordSettings


@dataclass(frozen=True)
class Policy:
    """What a reload may change. A call keeps the policy that it began with."""

    settings: RecordSettings
    end_hook: CallEndHook | None
    reviews: Mapping[str, AgentReview]  # by agent

    @property
    def has_hook(self) -> bool:
        return self.end_hook is not None
