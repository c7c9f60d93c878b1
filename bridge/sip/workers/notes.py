"""What the SIP front and a worker tell each other."""

from bridge.carriers.base.channel import Note
from bridge.sip.dialog import DialogState
from bridge.sip.message import Peer

# To a worker.


class Listening(Note):
    port: int
    tls_port: int


class Received(Note):
    data: bytes
    peer: Peer
    local_port: int | None  # of its connection
    offer: int | None  # numbers the INVITE of a new call, which has been authenticated


class Reached(Note):
    """The answer to `Reach`."""

    question: int
    local_port: int | None  # None if there is no connection
    failure: str


class Registration(Note):
    state: str
    trunk_peers: list[Peer]


class Skipped(Note):
    """What the front has dropped since it last said so, for one worker's metrics."""

    counts: dict[str, int]


ToWorker = Listening | Received | Reached | Registration | Skipped


# To the front.


class Send(Note):
    data: bytes
    peer: Peer


class Reach(Note):
    question: int
    peer: Peer
    may_connect: bool


class Authenticated(Note):
    peer: Peer


class Answered(Note):
    offer: int
    status: int


class DialogChanged(Note):
    state: DialogState


class DialogEnded(Note):
    call_id: str
    local_tag: str


ToFront = Send | Reach | Authenticated | Answered | DialogChanged | DialogEnded
