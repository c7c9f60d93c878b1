"""Passes a request to the process that has its call."""

from aiohttp import web

from bridge.carriers.base.peers import Unreachable
from bridge.legs.machine import Machine


class Fleet:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.name = machine, machine.name

    async def pass_on(self, request: web.Request, process: str) -> web.StreamResponse:
        raise Unreachable(is_known=False)
