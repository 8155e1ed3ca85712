"""`kg.options` as a decorator."""

import asyncio

import pytest

import kirigemm as kg
from kirigemm import settings
from kirigemm.errors import InputTypeError


def test_they_hold_inside_a_function_and_end_with_it():
    @kg.options(sm_budget=7)
    def budget(extra):
        return settings.current().sm_budget + extra

    assert (budget(extra=1), budget.__name__, settings.current().sm_budget) == (8, "budget", None)


def test_they_hold_inside_a_coroutine_and_not_in_its_neighbours():
    async def budget():
        await asyncio.sleep(0)
        return settings.current().sm_budget

    async def together():
        return await asyncio.gather(kg.options(sm_budget=7)(budget)(), budget(), kg.options(sm_budget=9)(budget)())

    assert asyncio.run(together()) == [7, None, 9]


def test_a_generator_is_refused():
    def tokens():
        yield

    async def streamed():
        yield

    for function in (tokens, streamed):
        with pytest.raises(InputTypeError, match="generator"):
            kg.options(batch_invariant=True)(function)
