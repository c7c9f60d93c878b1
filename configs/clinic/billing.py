"""A tool in Python. The type hints give its schema, and the docstring its description."""

from datetime import date, timedelta
from typing import Annotated, Literal

from pydantic import Field

PRICES_USD = {"filling": 180, "crown": 1200, "whitening": 360}


def payment_plan(
    treatment: Literal["filling", "crown", "whitening"],
    first_day: Annotated[date, Field(description="When the first payment is made")],
    payments: Annotated[int, Field(ge=1, le=6)] = 3,
) -> dict:
    """The price of a treatment, split into payments that are four weeks apart."""
    return {
        "total_usd": PRICES_USD[treatment],
        "each_usd": round(PRICES_USD[treatment] / payments, 2),
        "due": [first_day + timedelta(weeks=4 * number) for number in range(payments)],
    }
