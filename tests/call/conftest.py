import asyncio
import contextlib

import pytest

from bridge.audio.formats import MULAW
from bridge.call.events import CallClosed, CallEnded
from bridge.legs.facts import EndReason
from bridge.legs.model import ModelTraits
from tests.call.story import Story, VirtualLoop


@contextlib.contextmanager
def story_of(
    line=(), traits=(), tools=(), sessions=9, ready_ms=0, facts=(), reply_format=MULAW, **settings
):
    """However the story goes, its call ends once and leaves nothing behind."""
    loop, errors = VirtualLoop(), []
    loop.set_exception_handler(lambda loop, context: errors.append(context))
    line, traits = None if line is None else dict(line), ModelTraits(**dict(traits))
    with contextlib.closing(loop):
        story = Story(
            loop, settings, line, traits, tools, sessions, ready_ms, dict(facts), reply_format
        )
        yield story
        story.call.end(EndReason.CALLER_HUNG_UP)
        story.wait(1000)
        assert len(story.seen(CallEnded)) == len(story.seen(CallClosed)) == 1
        assert story.call.end_reason is not EndReason.INTERNAL_ERROR
        assert all(model.closed for model in story.models)
        assert not asyncio.all_tasks(loop) and not errors


@pytest.fixture
def begin():
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(story_of(**options))
