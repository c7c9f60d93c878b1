"""The built-in chat model, on CTranslate2."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import ctranslate2
from tokenizers import Tokenizer

from bridge.echo.responder import ResponderError
from bridge.local.conversion import converted
from bridge.local.dialogue import Message
from bridge.local.files import model_file

_START, _END = "<|im_start|>", "<|im_end|>"
_MAX_INSTRUCTION_TOKENS = 600
_MAX_CACHED_TOKENS = 2000  # of instructions, at 80 kB each
_MAX_REPLY_TOKENS = 80
_ENOUGH_TOKENS = 20  # a small model rambles, so it is stopped at the next end of a sentence


class BuiltInChat:
    """A `Chat` that generates one short reply at a time, in a thread. Closing a reply stops it."""

    history_chars = 600  # it reads them all again for each reply, which the caller waits for
    understands_keys = False

    def __init__(self, source: str, threads: int = 1) -> None:
        path = str(model_file(source, "tokenizer.json"))
        self._tokenizer = tokenizer = Tokenizer.from_file(path).compile()
        vocabulary = [tokenizer.id_to_token(at) for at in range(tokenizer.get_vocab_size())]
        folder = str(converted(source, vocabulary))
        self._load = partial(ctranslate2.Generator, folder, intra_threads=threads)
        self._generator = self._load()
        self._cached: set[tuple[str, ...]] = set()
        self._worker = ThreadPoolExecutor(1)

    async def reply(self, messages: Sequence[Message]) -> AsyncGenerator[str]:
        loop, unwanted = asyncio.get_running_loop(), threading.Event()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()  # _MAX_REPLY_TOKENS at most
        decoder = self._tokenizer.decode_stream(skip_special_tokens=True)

        def on_token(step: Any) -> bool:
            """Returns whether to stop."""
            piece = decoder.step(step.token_id) or ""
            loop.call_soon_threadsafe(pieces.put_nowait, piece)
            enough = step.step >= _ENOUGH_TOKENS and piece.endswith((".", "?", "!"))
            return enough or unwanted.is_set()

        work = loop.run_in_executor(self._worker, self._generate, messages, on_token)
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            await work
        finally:
            unwanted.set()
            work.cancel()

    def _generate(self, messages: Sequence[Message], on_token: Callable[[Any], bool]) -> None:
        instructions, *turns = (
            [_START, *self._tokens(f"{each['role']}\n{each['content']}"), _END, *self._tokens("\n")]
            for each in messages
        )
        if len(instructions) > _MAX_INSTRUCTION_TOKENS:
            raise ResponderError("the built-in chat model takes instructions of 400 words at most")
        self._cached.add(tuple(instructions))
        if sum(map(len, self._cached)) > _MAX_CACHED_TOKENS:  # only a reload empties the cache
            self._generator.unload_model()
            self._generator, self._cached = self._load(), {tuple(instructions)}
        prompt = [token for turn in turns for token in turn]
        self._generator.generate_batch(
            [[*prompt, _START, *self._tokens("assistant\n")]],
            static_prompt=instructions,
            include_prompt_in_result=False,
            max_length=_MAX_REPLY_TOKENS,
            repetition_penalty=1.1,
            end_token=_END,
            callback=on_token,
        )

    def _tokens(self, text: str) -> list[str]:
        """What a caller says stays text, even if it spells a special token."""
        ids = self._tokenizer.encode(text, encode_special_tokens=True).ids
        return [self._tokenizer.id_to_token(each) for each in ids]
