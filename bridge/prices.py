"""What a call's usage costs, by the operator's price table."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from bridge.legs.model import Usage
from bridge.settings import Table

_MILLION = 1_000_000

Dollars = Annotated[float, Field(ge=0)]


class Price(Table):
    """US dollars for a million tokens, or for a minute."""

    input_text: Dollars | None = None
    input_audio: Dollars | None = None
    cached_text: Dollars | None = None  # without these two, cached input costs as much as any
    cached_audio: Dollars | None = None
    output_text: Dollars | None = None
    output_audio: Dollars | None = None
    transcription: Dollars | None = None
    transcription_minute: Dollars | None = None
    billed_minute: Dollars | None = None


def price_of(model: str, prices: Mapping[str, Price]) -> Price | None:
    """The table for "provider/name", or else for the provider."""
    return prices.get(model) or prices.get(model.partition("/")[0])


_NO_PRICE = Price.model_construct()


class Bill:
    """Usage is priced as it comes, because a fallback model has other prices."""

    __slots__ = ("_limit_usd", "_price", "_prices", "_unpriced", "_usd", "_was_charged")

    def __init__(self, prices: Mapping[str, Price], limit_usd: float | None = None) -> None:
        self._limit_usd = limit_usd
        self._prices, self._price = prices, _NO_PRICE
        self._usd: float | None = None
        self._unpriced: tuple[str, ...] = ()
        self._was_charged = False

    @property
    def usd(self) -> float | None:
        """None while nothing has had a price: an unknown cost is not a free call."""
        return None if self._usd is None else round(self._usd, 6)

    @property
    def unpriced(self) -> tuple[str, ...]:
        """The keys that the table lacks, so that `usd` is too low."""
        return () if self._was_charged else self._unpriced

    @property
    def is_over_limit(self) -> bool:
        return self._limit_usd is not None and (self.usd or 0) >= self._limit_usd

    def carry_over(self, usd: float | None, unpriced: tuple[str, ...]) -> None:
        """What the call had cost before this process took it."""
        self._usd, self._unpriced = usd, unpriced

    def use_model(self, model: str) -> None:
        self._price = price_of(model, self._prices) or _NO_PRICE

    def add(self, usage: Usage) -> None:
        price = self._price
        cached_text = 0 if price.cached_text is None else usage.cached_text_tokens
        cached_audio = 0 if price.cached_audio is None else usage.cached_audio_tokens
        for key, amount, unit in (
            ("input_text", usage.input_text_tokens - cached_text, _MILLION),
            ("input_audio", usage.input_audio_tokens - cached_audio, _MILLION),
            ("cached_text", cached_text, _MILLION),
            ("cached_audio", cached_audio, _MILLION),
            ("output_text", usage.output_text_tokens, _MILLION),
            ("output_audio", usage.output_audio_tokens, _MILLION),
            ("transcription", usage.transcription_tokens, _MILLION),
            ("transcription_minute", usage.transcription_seconds, 60),
            ("billed_minute", usage.billed_seconds, 60),
        ):
            if amount <= 0:
                continue
            if (rate := getattr(price, key)) is not None:
                self._usd = (self._usd or 0) + rate * amount / unit
            elif key not in self._unpriced:
                self._unpriced += (key,)
        if usage.charged_usd:
            self._usd, self._was_charged = (self._usd or 0) + usage.charged_usd, True
