"""Who may send a request outside a dialog: a listed address, or a user who knows their password."""

import hmac
import re
import secrets
import time

import structlog
from aiosipua import AuthChallenge, SipDigestAuth, build_credentials, parse_auth
from cachetools import TTLCache

from bridge.sip.message import Message, Rejected, number_in
from bridge.sip.settings import SipSettings

REALM = "callbridge"
NONCE_LIFE_S = 60
MAX_WRONG_PASSWORDS = 10  # from one address, each within a minute of the last
_REMEMBERED = 20_000
_MAX_WARNINGS_A_MINUTE = 10

log = structlog.get_logger()


class Authenticator:
    """Checks a request's address or digest. A nonce is good once, and guessing is cut off."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self._began_at = time.monotonic()
        self._used_nonces: TTLCache[str, bool] = TTLCache(_REMEMBERED, NONCE_LIFE_S + 1)
        self._wrong_passwords: TTLCache[str, int] = TTLCache(_REMEMBERED, 60)
        self._warned: TTLCache[str, bool] = TTLCache(_MAX_WARNINGS_A_MINUTE, 60)

    def check(self, request: Message, settings: SipSettings) -> None:
        """Raises `Rejected`: 401 to ask for a password, or 403."""
        host = request.peer.host
        if settings.allows(host):
            return
        if not settings.users:
            raise self._forbid(host, "its address is not in sip.allow")
        offered = (parse_auth(each).params for each in request.values("authorization"))
        login = next((params for params in offered if params.get("realm") == REALM), {})
        nonce = login.get("nonce", "")
        # A nonce is signed for one address, so a forged source cannot use up another's tries.
        if not self._is_fresh(nonce, host) or nonce in self._used_nonces:
            raise self._challenge(host, stale=bool(login))
        wrong = self._wrong_passwords.get(host, 0)
        if wrong >= MAX_WRONG_PASSWORDS:
            raise self._forbid(host, "too many wrong passwords")
        if not _knows_password(login, request.method, settings):
            self._wrong_passwords[host] = wrong + 1
            raise self._forbid(host, "wrong user or password")
        self._used_nonces[nonce] = True

    def _age_s(self) -> int:
        return int(time.monotonic() - self._began_at)

    def _signed(self, stamp: str, host: str) -> str:
        return f"{stamp}.{hmac.digest(self._key, f'{stamp} {host}'.encode(), 'sha256')[:16].hex()}"

    def _is_fresh(self, nonce: str, host: str) -> bool:
        stamp, issued_s = nonce.rpartition(".")[0], number_in(nonce.partition(".")[0])
        ours = hmac.compare_digest(nonce.encode(), self._signed(stamp, host).encode())
        return ours and issued_s is not None and self._age_s() - issued_s < NONCE_LIFE_S

    def _challenge(self, host: str, *, stale: bool) -> Rejected:
        nonce = self._signed(f"{self._age_s()}.{secrets.token_hex(8)}", host)
        challenge = f'Digest realm="{REALM}", nonce="{nonce}", algorithm=MD5, qop="auth"'
        if stale:
            challenge += ", stale=true"
        return Rejected(401, headers=[("WWW-Authenticate", challenge)])

    def _forbid(self, host: str, why: str) -> Rejected:
        if host not in self._warned and len(self._warned) < _MAX_WARNINGS_A_MINUTE:
            self._warned[host] = True
            log.warning("sip peer refused", address=host, why=why)
        return Rejected(403)


def _knows_password(login: dict[str, str], method: str, settings: SipSettings) -> bool:
    user, count = login.get("username", ""), login.get("nc", "1")
    password = settings.users.get(user)
    if password is None or not re.fullmatch(r"[0-9a-fA-F]{1,8}", count):
        return False
    challenge = {"realm": REALM, "nonce": login["nonce"], "qop": login.get("qop", "")}
    expected = build_credentials(
        SipDigestAuth(user, password.get_secret_value()),
        AuthChallenge("Digest", challenge),
        method,
        login.get("uri", ""),
        nonce_count=int(count, 16),
        cnonce=login.get("cnonce", ""),
    )
    given = login.get("response", "").lower().encode()
    return expected is not None and hmac.compare_digest(expected.params["response"].encode(), given)
